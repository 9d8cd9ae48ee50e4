package sqltx_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/sqltx"
)

func TestEveryModeOfHandlerAndAHookWriteThroughIt(t *testing.T) {
	r := newRig(t)
	r.Stream("TASKS", "tasks.>")
	w, err := consumer.New(consumer.Config{
		Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "writer", Logger: testenv.Logger(t),
		OnEnd: func(_ context.Context, tx pgx.Tx, task consumer.EndedTask) error {
			return service(sqltx.DB(tx), task.Identity.Key+"-ended", succeed)
		},
	})
	must(t, err)
	short := func(_ context.Context, tx pgx.Tx, task *consumer.Task[string]) (int, error) {
		return 0, note(sqltx.Tx(tx), task.Data)
	}
	consumer.Handle(w, "tasks.each", short)
	consumer.Handle(w, "tasks.group", short, consumer.GroupCommit(8))
	consumer.HandleBatch(w, "tasks.batch", func(_ context.Context, tx pgx.Tx, tasks []*consumer.Task[string]) ([]int, error) {
		return make([]int, len(tasks)), note(sqltx.Tx(tx), tasks[0].Data)
	})
	consumer.HandleLong(w, "tasks.long", func(ctx context.Context, task *consumer.LongTask[string]) (int, error) {
		tx, err := task.Tx(ctx)
		if err != nil {
			return 0, err
		}
		return 0, note(sqltx.Tx(tx), task.Data)
	})
	r.run(w)
	for _, mode := range []string{"each", "group", "batch", "long"} {
		must(t, consumer.Submit(t.Context(), r.JS, "tasks."+mode, mode, mode))
	}
	testenv.Eventually(t, "a note of each handler and each ending", func() bool { return r.Count(`SELECT count(*) FROM notes`) == 8 })
}

func TestARequestWritesThroughItOnce(t *testing.T) {
	r := newRig(t)
	keys, err := httpkey.New(httpkey.Config{
		Pool: r.Pool, Name: "api", Logger: testenv.Logger(t), Scope: func(*http.Request) (string, error) { return "ann", nil },
	})
	must(t, err)
	handler := keys.Wrap(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		tx, err := httpkey.Tx(req.Context())
		if err != nil || service(sqltx.DB(tx), "a", succeed) != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	for range 2 {
		req, answer := httptest.NewRequest(http.MethodPost, "/notes", nil), httptest.NewRecorder()
		req.Header.Set("Idempotency-Key", "k")
		if handler.ServeHTTP(answer, req); answer.Code != http.StatusOK || r.notes() != "a" {
			t.Errorf("the status is %d, and the notes are %q: %s", answer.Code, r.notes(), answer.Body)
		}
	}
}
