package admin_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestErasingUnderAChildReachesAllItsGenerations(t *testing.T) {
	d := newDesk(t)
	w := d.worker(d.Config("shop"))
	consumer.Handle(w, "tasks.shop.order", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (string, error) {
		if task.Data < 5 {
			task.Emit("next", "tasks.shop.order", task.Data+1)
		}
		if task.Data == 1 {
			return "2 Oak Street", nil
		}
		return "1 Elm Street", nil
	})
	d.Run(t.Context(), w)
	d.must(consumer.Submit(t.Context(), d.JS, "tasks.shop.order", "o1", 1))
	d.await(5, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done' AND NOT EXISTS (SELECT FROM semel.relay_unsent)`)

	d.erase(admin.EraseRequest{Root: testenv.Value[string](d.Env, `SELECT key FROM semel.task_keys WHERE parent = 'o1'`)})
	d.requireIn("Elm Street", "")
	d.requireIn("Oak Street", "task_keys")
}

func TestErasingRefusesAHandoffThatIsStillInItsStream(t *testing.T) {
	d := newDesk(t)
	startReviewer := func() (stop func()) {
		w := d.worker(d.Config("review"))
		consumer.Handle(w, "tasks.review.order", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) { return task.Data, nil })
		return d.Run(t.Context(), w)
	}
	stop := startReviewer()
	d.must(consumer.Submit(t.Context(), d.JS, "tasks.review.order", "other", "2 Oak Street"))
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	stop()
	w := d.worker(d.Config("shop"))
	consumer.Handle(w, "tasks.shop.order", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) {
		task.Handoff("review", "tasks.review.order", "1 Elm Street")
		return 1, nil
	})
	d.Run(t.Context(), w)
	d.submit("tasks.shop.order", "o1")
	d.await(1, `SELECT count(*) FROM semel.relay_sent`)
	d.requireRefusal("o1", "of TASKS, which is unread")

	blind, err := admin.New(admin.Config{Pool: d.Pool})
	d.must(err)
	preview, err := blind.Erase(t.Context(), admin.EraseRequest{Key: "o1", DryRun: true})
	if d.must(err); !strings.Contains(strings.Join(preview.Unreached, " "), "Without the broker") {
		t.Errorf("with no broker, the report says only %q", preview.Unreached)
	}

	startReviewer()
	d.await(3, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	d.erase(admin.EraseRequest{Key: "o1"})
	d.requireIn("Elm Street", "")
}

func TestErasingNamesCallsUnderOtherKeys(t *testing.T) {
	d := newDesk(t)
	register := effect.Effect[string, int]{Name: "register", Call: func(context.Context, string, string) (int, error) { return 1, nil }}
	w := d.worker(d.Config("shop"))
	consumer.HandleLong(w, "tasks.shop.order", func(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
		return register.Do(semel.WithKey(ctx, "customer-7"), "account", "1 Elm Street")
	})
	d.Run(t.Context(), w)
	d.submit("tasks.shop.order", "o1")
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	namesTheKey := func() bool {
		return strings.Contains(strings.Join(d.erase(admin.EraseRequest{Root: "o1"}).Unreached, " "), `"customer-7"`)
	}
	if !namesTheKey() {
		t.Error("the report does not name the key that still has the address")
	}
	d.erase(admin.EraseRequest{Key: "customer-7"})
	d.requireIn("Elm Street", "")
	if namesTheKey() {
		t.Error("the report names a key that has been erased")
	}
}

func TestAnErasedCallIsNeitherReplayedNorMadeAgain(t *testing.T) {
	d := newDesk(t)
	ledger, err := effect.NewLedger(effect.Config{Pool: d.Pool, Name: "script"})
	d.must(err)
	for key, outcome := range map[string]error{"done": nil, "failed": semel.Definite(errors.New("nobody is home"))} {
		calls := 0
		courier := effect.Effect[string, int]{Name: "courier", Call: func(context.Context, string, string) (int, error) {
			calls++
			return 1, outcome
		}}
		book := func() error {
			_, err := courier.Do(semel.WithKey(ledger.Context(t.Context()), key), "parcel", "1 Elm Street")
			return err
		}
		if err := book(); !errors.Is(err, outcome) {
			t.Fatal(err)
		}
		d.erase(admin.EraseRequest{Key: key})
		err := book()
		if class, _ := semel.Classify(err); !errors.Is(err, semel.ErrErased) || class != semel.ClassPermanent || calls != 1 {
			t.Errorf("the %s call gave %v, after %d calls", key, err, calls)
		}
	}
	d.requireIn("Elm Street", "")
}

func TestAnErasedMemoIsNotMadeAnew(t *testing.T) {
	d := newDesk(t)
	ledger, err := effect.NewLedger(effect.Config{Pool: d.Pool, Name: "script"})
	d.must(err)
	made := 0
	plan := func() error {
		_, err := effect.Memo(semel.WithKey(ledger.Context(t.Context()), "k"), "plan", func(context.Context) (string, error) {
			made++
			return "1 Elm Street", nil
		})
		return err
	}
	d.must(plan())
	d.erase(admin.EraseRequest{Key: "k"})
	if err := plan(); !errors.Is(err, semel.ErrErased) || made != 1 {
		t.Errorf("got %v, and the memo was made %d times", err, made)
	}
	d.requireIn("Elm Street", "")
}

func TestErasingRefusesAMessageThatOneOfTwoConsumersHasYetToTake(t *testing.T) {
	d := newDesk(t)
	start := func(name string) (stop func()) {
		config := d.Config(name)
		config.Subjects, config.Alongside = []string{"tasks.shop.>"}, []string{"slow"}
		w := d.worker(config)
		consumer.Handle(w, "tasks.shop.order", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) {
			if task.Key == "o1" && name == "shop" {
				task.Emit("label", "tasks.shop.label", "1 Elm Street")
			}
			return 1, nil
		})
		consumer.Handle(w, "tasks.shop.label", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) { return task.Data, nil })
		return d.Run(t.Context(), w)
	}
	stop := start("slow")
	d.submit("tasks.shop.order", "o1")
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	stop()
	start("shop")
	d.await(3, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done' AND NOT EXISTS (SELECT FROM semel.relay_unsent)`)
	d.requireRefusal("o1", "of TASKS, which is unread")

	start("slow")
	d.await(4, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	d.erase(admin.EraseRequest{Root: "o1"})
	d.requireIn("Elm Street", "")
}

func TestErasingReachesWhatATaskDoesWhileItLooks(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		request admin.EraseRequest
		left    string
	}{
		"a child":        {admin.EraseRequest{Root: "o1"}, ""},
		"a sent message": {admin.EraseRequest{Key: "o1", DeleteMessages: true}, "task_keys"}, // The child's result stays.
	} {
		t.Run(name, func(t *testing.T) {
			d := newDesk(t)
			w := d.worker(d.Config("shop"))
			consumer.Handle(w, "tasks.shop.order", func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (int, error) {
				task.Emit("label", "tasks.shop.label", "1 Elm Street")
				return 1, nil
			})
			consumer.Handle(w, "tasks.shop.label", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) { return task.Data, nil })
			d.Run(t.Context(), w)
			// The erasure reads this table once it has chosen its keys. These tasks never do.
			lock, err := d.Pool.Begin(t.Context())
			d.must(err)
			defer func() { _ = lock.Rollback(context.Background()) }()
			_, err = lock.Exec(t.Context(), `LOCK TABLE semel.journal_effect_callers`)
			d.must(err)
			c.request.Actor = "tester"
			erased := make(chan error, 1)
			go func() {
				erasure, err := d.Erase(t.Context(), c.request)
				if err == nil && (len(erasure.Messages) != 1 || erasure.Messages[0].Gone != c.request.DeleteMessages) {
					err = fmt.Errorf("its messages are %+v", erasure.Messages)
				}
				erased <- err
			}()
			d.await(1, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation' AND query LIKE '%$2::text[] IS NULL%'`)

			d.submit("tasks.shop.order", "o1")
			d.await(2, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done' AND NOT EXISTS (SELECT FROM semel.relay_unsent)`)
			d.awaitAcks()
			d.must(lock.Rollback(t.Context()))
			d.must(testenv.Receive(t, "the erasure", erased))
			d.requireIn("Elm Street", c.left)
		})
	}
}
