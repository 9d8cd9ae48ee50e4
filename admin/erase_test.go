package admin_test

import (
	"context"
	"encoding/hex"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// tablesWith searches a dump of every table of the schema for the text, as it is and as bytes.
func (d desk) tablesWith(text string) string {
	var found []string
	for _, table := range testenv.Value[[]string](d.Env, `SELECT array_agg(tablename::text ORDER BY 1) FROM pg_tables WHERE schemaname = 'semel'`) {
		var dump strings.Builder
		d.must(d.Pool.AcquireFunc(d.t.Context(), func(conn *pgxpool.Conn) error {
			_, err := conn.Conn().PgConn().CopyTo(d.t.Context(), &dump, `COPY semel.`+table+` TO STDOUT`)
			return err
		}))
		if strings.Contains(dump.String(), text) || strings.Contains(dump.String(), hex.EncodeToString([]byte(text))) {
			// Which of the two has a sent message depends on whether its relay knew the stream.
			found = append(found, strings.NewReplacer("relay_outbox_sent", "relay_sent", "relay_log", "relay_sent").Replace(table))
		}
	}
	slices.Sort(found)
	return strings.Join(slices.Compact(found), " ")
}

// shipping runs a worker that spreads each task's address over the tables. An
// order fails once, goes on from a failed step, memoises, calls a courier, and starts a child that sends mail.
func (d desk) shipping() (calls *atomic.Int64) {
	calls = new(atomic.Int64)
	d.Stream("MAIL", "mail.>")
	courier := effect.Effect[string, string]{Name: "courier", Call: func(_ context.Context, _, address string) (string, error) {
		calls.Add(1)
		return "booked for " + address, nil
	}}
	w := d.worker(d.Config("shop"))
	consumer.HandleLong(w, "tasks.shop.*", func(ctx context.Context, task *consumer.LongTask[string]) (string, error) {
		_, _ = effect.Memo(ctx, "map", func(context.Context) (string, error) { return "", errors.New("no map has " + task.Data) })
		address, err := effect.Memo(ctx, "address", func(context.Context) (string, error) { return task.Data, nil })
		if err != nil {
			return "", err
		}
		booked, err := courier.Do(ctx, "parcel", address)
		if err == nil && task.Attempt == 1 {
			err = semel.Definite(errors.New("nobody is home at " + address))
		}
		task.Emit("label", "tasks.shop.label", address)
		return booked, err
	})
	consumer.Handle(w, "tasks.shop.label", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) {
		task.Emit("mail", "mail.shipped", task.Data)
		return task.Data, nil
	})
	consumer.Handle(w, "tasks.shop.doomed", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) {
		return "", semel.Permanent(errors.New("there is no " + task.Data))
	})
	d.Run(d.t.Context(), w)
	return calls
}

func (d desk) ship(scope, key, address string) {
	d.must(consumer.Submit(semel.WithScope(d.t.Context(), scope), d.JS, "tasks.shop.order", key, address))
	d.await(1, `SELECT count(*) FROM semel.relay_sent s JOIN semel.task_keys k ON k.key = s.parent AND k.scope = s.scope
		WHERE s.stream = 'MAIL' AND k.scope = $1 AND k.root = $2`, scope, key)
	d.await(0, `SELECT count(*) FROM semel.relay_unsent`) // The label may be marked sent after the mail.
	d.awaitAcks()
}

func (d desk) awaitAcks() {
	testenv.Eventually(d.t, "the acks", func() bool {
		durable, err := d.JS.Consumer(d.t.Context(), "TASKS", "shop")
		d.must(err)
		return durable.CachedInfo().NumAckPending == 0
	})
}

func (d desk) erase(r admin.EraseRequest) *admin.Erasure {
	d.t.Helper()
	r.Actor = "tester"
	erasure, err := d.Erase(d.t.Context(), r)
	d.must(err)
	return erasure
}

func (d desk) requireIn(text, want string) {
	d.t.Helper()
	if got := d.tablesWith(text); got != want {
		d.t.Fatalf("%q is in the tables %q, want %q", text, got, want)
	}
}

const everywhere = "journal_effects journal_failures journal_memos relay_sent task_attempts task_keys"

func TestErasingLeavesNoTraceAndNoWayToRunAgain(t *testing.T) {
	d := newDesk(t)
	calls := d.shipping()
	d.ship("acme", "o1", "1 Elm Street")
	d.ship("acme", "o2", "2 Oak Street")
	d.ship("other", "o1", "3 Ash Street")

	request := admin.EraseRequest{Scope: "acme", Root: "o1", DeleteMessages: true, DryRun: true, Note: "request 7"}
	preview := d.erase(request)
	d.requireIn("Elm Street", everywhere)
	request.DryRun = false
	erasure := d.erase(request)
	d.requireIn("Elm Street", "")
	d.requireIn("Oak Street", everywhere)
	d.requireIn("Ash Street", everywhere)
	if !maps.Equal(preview.Rows, erasure.Rows) || erasure.Rows["failures"] != 1 || len(erasure.Messages) != 2 || !erasure.Messages[0].Gone || len(d.Env.Messages("MAIL")) != 2 {
		t.Errorf("the dry run said %+v, the erasure %+v, and MAIL has %d messages", preview, erasure, len(d.Env.Messages("MAIL")))
	}
	d.require(1, `SELECT count(*) FROM semel.admin_audit WHERE action = 'erase' AND actor = 'tester' AND key = 'o1' AND detail LIKE '%request 7'`)

	openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get("key?scope=acme&key=o1").want(http.StatusOK, "Data of this key has been erased", "request 7")

	acme := semel.WithScope(t.Context(), "acme")
	if got, err := consumer.SubmitAndWait[[]byte](acme, d.JS, "tasks.shop.order", "o1", []byte(`"1 Elm Street"`)); !errors.Is(err, semel.ErrErased) {
		t.Errorf("the duplicate got %q, %v", got, err)
	}
	d.requireIn("Elm Street", "")
	// Another hop of the key meets the erased effect, and can neither replay nor repeat it.
	late := &nats.Msg{Subject: "tasks.shop.order", Data: []byte(`"1 Elm Street"`), Header: nats.Header{}}
	semel.Identity{Scope: "acme", Key: "o1", Hop: "late"}.SetHeader(late.Header)
	_, err := d.JS.PublishMsg(t.Context(), late)
	d.must(err)
	d.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead' AND hop = 'late' AND error LIKE '%result was erased%'`)
	if calls.Load() != 3 {
		t.Errorf("the courier was called %d times, want 3", calls.Load())
	}

	d.erase(admin.EraseRequest{Scope: "acme", Key: "o2"})
	d.requireIn("Oak Street", "relay_sent task_keys") // Those of its child.
	d.erase(admin.EraseRequest{Scope: "other", WholeScope: true})
	d.requireIn("Ash Street", "")
}

func TestErasingRefusesUnfinishedWorkByName(t *testing.T) {
	d := newDesk(t)
	d.shipping()
	d.ship("acme", "o1", "1 Elm Street")
	refused := func(r admin.EraseRequest, want string) {
		t.Helper()
		r.Scope, r.WholeScope, r.Actor = "acme", true, "tester"
		erasure, err := d.Erase(t.Context(), r)
		if !errors.Is(err, admin.ErrUnfinished) || !strings.Contains(err.Error(), want) || len(erasure.Unfinished) != 1 {
			t.Fatalf("got %+v, %v; want a refusal with %q", erasure, err, want)
		}
		d.require(1, `SELECT count(*) FROM semel.journal_memos`)
	}
	d.must(consumer.Submit(semel.WithScope(t.Context(), "acme"), d.JS, "tasks.shop.doomed", "o2", "9 Elm Street"))
	d.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
	refused(admin.EraseRequest{}, `key "o2" has tasks.shop.doomed, which is dead`)
	// Work that appears after the preview stops the transaction itself.
	err := d.EraseWithoutPreview(t.Context(), "acme")
	d.must(err)
	d.require(1, `SELECT count(*) FROM semel.journal_memos`)
	d.do(onKey(admin.Discard, "o2"), 1, 0)

	_, err = d.JS.CreateConsumer(t.Context(), "MAIL", jetstream.ConsumerConfig{Durable: "mailer"})
	d.must(err)
	refused(admin.EraseRequest{DeleteMessages: true}, "message 1 of MAIL, which is unread")
	d.requireIn("9 Elm Street", "admin_audit task_attempts")
	if erasure := d.erase(admin.EraseRequest{Scope: "acme", WholeScope: true}); erasure.Messages[0].Gone || len(d.Env.Messages("MAIL")) != 1 {
		t.Errorf("a message was deleted unasked: %+v", erasure)
	}
	d.requireIn("Elm Street", "")
}

func TestErasingDeletesNoMessageThatHasTakenAnothersSequence(t *testing.T) {
	d := newDesk(t)
	d.shipping()
	d.ship("acme", "o1", "1 Elm Street")
	d.must(d.JS.DeleteStream(t.Context(), "MAIL"))
	d.Stream("MAIL", "mail.>")
	_, err := d.JS.Publish(t.Context(), "mail.other", nil)
	d.must(err)
	d.erase(admin.EraseRequest{Scope: "acme", Root: "o1", DeleteMessages: true})
	if len(d.Env.Messages("MAIL")) != 1 {
		t.Error("the other message was deleted")
	}
}

func TestARepeatedRequestIsToldThatItsResultWasErased(t *testing.T) {
	d := newDesk(t)
	runs := 0
	inbox, err := dedupe.New(dedupe.Config{Pool: d.Pool, Name: "api"})
	d.must(err)
	do := func() ([]byte, error) {
		return dedupe.Do(semel.WithKey(t.Context(), "k"), inbox, dedupe.Fingerprint{}, func(context.Context, pgx.Tx) ([]byte, error) {
			runs++
			return []byte("Elm Street"), nil
		})
	}
	keys, err := httpkey.New(httpkey.Config{Pool: d.Pool, Name: "web", Scope: func(*http.Request) (string, error) { return "", nil }})
	d.must(err)
	post := func() *httptest.ResponseRecorder {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", nil)
		r.Header.Set(semel.HeaderKey, "k")
		keys.Wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			runs++
			_, _ = io.WriteString(w, "Elm Street")
		})).ServeHTTP(w, r)
		return w
	}
	_, err = do()
	d.must(err)
	post()
	d.erase(admin.EraseRequest{Key: "k"})
	d.requireIn("Elm Street", "")
	got, err := do()
	if w := post(); !errors.Is(err, semel.ErrErased) || w.Code != http.StatusGone || !strings.Contains(w.Body.String(), `"erased"`) || runs != 2 {
		t.Errorf("Do gave %q, %v; HTTP gave %d %s; %d runs", got, err, w.Code, w.Body, runs)
	}
}

func TestAnErasureThatCouldTakeTooMuchIsRefused(t *testing.T) {
	d := newDesk(t)
	for _, r := range []admin.EraseRequest{{Scope: "acme"}, {WholeScope: true}, {Key: "k", Root: "k"}, {Key: "k", Scope: "acme", WholeScope: true}, {Key: "\x00"}} {
		r.Actor = "tester"
		if _, err := d.Erase(t.Context(), r); !errors.Is(err, admin.ErrInvalid) {
			t.Errorf("%+v: got %v", r, err)
		}
	}
	if d.erase(admin.EraseRequest{Root: "unknown"}).Found {
		t.Error("an unknown root was found")
	}
	d.require(0, `SELECT count(*) FROM semel.admin_audit`)
}
