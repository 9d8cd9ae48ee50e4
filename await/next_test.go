package await_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

// chat listens until it is told "bye", or "pass", which hands it on.
func chat(ctx context.Context, task *job) (string, error) {
	var heard []string
	for {
		said, err := await.Next[string](ctx, "chat", time.Hour)
		switch {
		case errors.Is(err, await.ErrTimeout):
			said = "silence"
		case err != nil:
			return "", err
		case said == "pass":
			task.Handoff("on", "tasks.job", 0)
			return "passed", nil
		case said == "bye":
			return strings.Join(heard, " "), nil
		}
		heard = append(heard, said)
	}
}

func (r *rig) send(key, id string, payload any, want tasks.Status) {
	r.t.Helper()
	receipt, err := r.tasks.Send(r.t.Context(), nil, key, "chat", id, payload)
	must(r.t, err)
	wantEqual(r.t, "the receipt of "+id, receipt, tasks.Receipt{Status: want})
}

func (r *rig) waitNext(n int) {
	r.t.Helper()
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending p JOIN semel.journal_waits w ON w.id = ANY (p.waits)
		WHERE p.state = 'waiting' AND w.name = $1`, fmt.Sprint("chat #", n))
}

func unreadIDs(unread []tasks.Unread) (ids string) {
	for _, m := range unread {
		ids += fmt.Sprintf("%s/%s=%s;", m.Mailbox, m.ID, m.Payload)
	}
	return ids
}

// noteUnread makes the reason of each ending its unread messages. Its role cannot read Semel's tables.
func (r *rig) noteUnread(cfg *consumer.Config) {
	r.Exec(`GRANT INSERT ON endings TO PUBLIC`)
	cfg.OnBegin = func(ctx context.Context, tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `SET LOCAL ROLE pg_monitor`)
		return err
	}
	cfg.OnEnd = func(ctx context.Context, tx pgx.Tx, task consumer.EndedTask) error {
		_, err := tx.Exec(ctx, `INSERT INTO endings VALUES ($1, $2, $3)`, task.Identity.Key, task.Outcome, unreadIDs(task.Unread))
		return err
	}
}

func TestMailboxGivesEachMessageOnceInOrder(t *testing.T) {
	r := newRig(t)
	w := r.worker(chat)
	consumer.HandleSignals(w, "tasks.signal")
	r.run(w)
	r.send("k", "1", "one", tasks.Stored)
	r.send("k", "2", 2, tasks.Stored) // It does not decode.
	r.send("k", "3", "one", tasks.Stored)
	r.submit("k", 0)
	r.waitNext(3)
	wantEqual(t, "what it waits for", r.waitPhase("k", tasks.Waiting).Waits[0].Mailbox, "chat")
	r.send("k", "1", "one", tasks.Duplicate)
	r.send("k", "1", "uno", tasks.Conflict)
	for _, bad := range []struct {
		name, id string
		payload  any
	}{{"chat", "", "no id"}, {"chat", "2", 2}, {"", "2", "two"}, {strings.Repeat("x", 241), "2", "two"}} {
		if _, err := r.tasks.Send(t.Context(), nil, "k", bad.name, bad.id, bad.payload); !errors.Is(err, tasks.ErrBadSignal) {
			t.Errorf("%v: got %v", bad, err)
		}
	}
	r.send("k", "2", "two", tasks.Delivered)
	r.waitNext(4)
	r.pass(time.Hour)
	r.waitNext(5)
	must(t, consumer.Submit(t.Context(), r.JS, "tasks.signal", "last", []byte(`{"key":"k","mailbox":"chat","payload":"bye"}`)))
	r.wantResult("k", "one one two silence")
	r.send("k", "last", "bye", tasks.Duplicate)
	r.send("k", "after", "hello?", tasks.Late)

	r.other("audit", "tasks.job", chat) // It has the same message.
	r.waitCount(1, `SELECT count(*) FROM semel.task_keys WHERE consumer = 'audit' AND result = '"one one two"'`)
}

func TestMailboxGoesOnWithAHandoffAndEndsUnread(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(chat, r.noteUnread))
	for _, said := range []string{"one", "pass", "two", "bye", "three", "four"} {
		r.send("k", said, said, tasks.Stored)
	}
	r.submit("k", 0)
	r.waitDone(2)
	const unread = `chat/three="three";chat/four="four";`
	r.wantResult("k", "two")
	wantEqual(t, "unread in the state", unreadIDs(r.waitPhase("k", tasks.Done).Unread), unread)
	wantEqual(t, "unread in both endings", testenv.Value[string](r.Env, `SELECT string_agg(reason, '|' ORDER BY reason) FROM endings`), "|"+unread)

	r.send("never comes", "1", "one", tasks.Stored)
	r.waitCount(0, `SELECT count(*) FROM semel.relay_unsent`)
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(t, err)
	for _, key := range []string{"k", "never comes"} {
		_, err := operator.Erase(t.Context(), admin.EraseRequest{Key: key, Actor: "test"})
		must(t, err)
	}
	wantEqual(t, "unread once erased", unreadIDs(r.waitPhase("k", tasks.Done).Unread), "")
	wantEqual(t, "what is left", r.Count(`SELECT count(*) FROM semel.journal_answers WHERE key <> 'k' OR value LIKE '"%'`), 0)
}

func TestMailboxMessageThatRacesTheEndingIsUnreadAndThenPurged(t *testing.T) {
	r := newRig(t)
	ending := make(chan struct{})
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		select {
		case <-ending:
		case <-ctx.Done():
		}
		return "", ctx.Err()
	}, r.noteUnread, func(cfg *consumer.Config) { cfg.Retention = time.Second }))
	r.submit("k", 0)
	r.waitPhase("k", tasks.Running)
	tx := r.begin(pgx.ReadCommitted)
	_, err := r.tasks.Send(t.Context(), tx, "k", "chat", "1", "wait!")
	must(t, err)
	close(ending)
	testenv.Eventually(t, "the task waits for the sender", func() bool {
		return r.Count(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) > 0
	})
	must(t, tx.Commit(t.Context()))
	r.waitCount(1, `SELECT count(*) FROM endings WHERE reason = 'chat/1="wait!";'`)
	r.waitCount(0, `SELECT count(*) FROM semel.journal_answers`)
}

func TestMailboxThatIsFullRefusesNewMessages(t *testing.T) {
	r := newRig(t)
	r.send("k", "0", "", tasks.Stored)
	r.Exec(`INSERT INTO semel.journal_answers (id, scope, key, kind, name, state, round, sent_id, value)
		SELECT gen_random_uuid(), '', 'k', 'mailbox', 'chat', 'given', n + 1, n, '""' FROM generate_series(1, 998) n`)
	r.send("k", "999", "", tasks.Stored)
	if _, err := r.tasks.Send(t.Context(), nil, "k", "chat", "1000", ""); !errors.Is(err, tasks.ErrMailboxFull) {
		t.Errorf("got %v", err)
	}
	r.send("k", "999", "", tasks.Duplicate)
}

func TestLoopThatComesBackToAWaitIsRefused(t *testing.T) {
	t.Parallel()
	approval := await.OnSignal[verdict]("approval", nil)
	signal := func(ctx context.Context, _ int) error {
		_, err := await.Signal[verdict](ctx, "approval", 0)
		return err
	}
	first := func(ctx context.Context, round int) error {
		_, err := await.First(ctx, fmt.Sprint("round ", round), approval)
		return err
	}
	next := func(ctx context.Context) error {
		_, err := await.Next[string](ctx, "chat", 0)
		return err
	}
	for name, c := range map[string]struct {
		wait  func(ctx context.Context, round int) error
		cause string
		calls int32
	}{
		"signal": {signal, "await.Next", 1},
		"first":  {first, "await.Next", 1},
		"signal after first": {func(ctx context.Context, round int) error {
			if round == 0 {
				return first(ctx, round)
			}
			return signal(ctx, round)
		}, "await.Next", 2},
		"sleep":       {func(ctx context.Context, _ int) error { return await.Sleep(ctx, "nap", 0) }, "used twice", 1},
		"two readers": {func(ctx context.Context, _ int) error { return await.Parallel(ctx, next, next) }, "two branches", 0},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				for round, cents := range []int{500, 90_000, 7} {
					_ = c.wait(ctx, round) // It swallows every error.
					_, _ = r.charge.Do(ctx, fmt.Sprint(round), cents)
				}
				return "paid", nil
			}))
			r.signal("k", "approval", yes, tasks.Stored)
			r.submit("k", 0)
			if got := r.waitPhase("k", tasks.Dead).Error; !strings.Contains(got, c.cause) {
				t.Errorf("it is dead of %q, want %q", got, c.cause)
			}
			wantEqual(t, "payments", r.calls.Load(), c.calls)
		})
	}
}

func TestTimeoutAndChildsResultMayBeAskedForTwice(t *testing.T) {
	r := newRig(t)
	r.other("quotes", "tasks.quote", func(context.Context, *job) (string, error) { return "7", nil })
	r.run(r.worker(func(ctx context.Context, _ *job) (told string, _ error) {
		child := await.Start[string](ctx, "quote", "tasks.quote", 0)
		for range 2 {
			quote, err := child.Result(ctx)
			if err != nil {
				return "", err
			}
			_, err = await.Signal[verdict](ctx, "approval", time.Millisecond)
			told += fmt.Sprint(quote, errors.Is(err, await.ErrTimeout))
		}
		return told, nil
	}))
	r.submit("k", 0)
	r.wantResult("k", "7true7true")
}
