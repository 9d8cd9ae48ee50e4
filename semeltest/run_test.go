package semeltest_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/semeltest"
)

// Users need no TestMain. This one shows that crashed workers leave nothing behind.
func TestMain(m *testing.M) { testenv.MainForSemeltest(m) }

func TestRunReportsAHandoffThatLostItsKey(t *testing.T) {
	t.Parallel()
	submitAnew := func(ctx context.Context, env *semeltest.Env, _ *consumer.LongTask[int]) error {
		return consumer.Submit(ctx, env.JetStream, "tasks.second", semel.NewKey(), 2)
	}
	for name, c := range map[string]struct {
		pass  func(context.Context, *semeltest.Env, *consumer.LongTask[int]) error
		allow bool
		want  string
	}{
		"new key":         {pass: submitAnew, want: "a handler sent a task to tasks.second without"},
		"allowed new key": {pass: submitAnew, allow: true},
		"no key": {want: "a handler sent a task to tasks.second without", pass: func(ctx context.Context, env *semeltest.Env, _ *consumer.LongTask[int]) error {
			_, err := env.JetStream.Publish(ctx, "tasks.second", []byte("1"))
			return err
		}},
		"child key": {want: `second repeated the effect charge ("deposit") of first`, pass: func(_ context.Context, _ *semeltest.Env, task *consumer.LongTask[int]) error {
			task.Emit("next", "tasks.second", 1)
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := &recorder{T: t}
			env, charge := semeltest.New(r), (&bank{}).effect()
			agent(env, "first", func(ctx context.Context, task *consumer.LongTask[int]) (string, error) {
				id, err := charge.Do(ctx, "deposit", 1)
				return id, errors.Join(err, c.pass(ctx, env, task))
			})
			agent(env, "second", func(ctx context.Context, task *consumer.LongTask[int]) (string, error) {
				return charge.Do(ctx, "deposit", task.Data)
			})
			if c.allow {
				env.AllowNewKey("tasks.second")
			}
			env.Submit("tasks.first", "k", 1)
			if env.Run(); !c.allow {
				r.want(c.want)
			} else if len(r.failures) > 0 {
				t.Errorf("reported: %q", r.failures)
			}
		})
	}
}

func TestRunWaitsOutRetriesAndTakesATaskFromTheOutbox(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	agent(env, "flaky", func(_ context.Context, task *consumer.LongTask[int]) (string, error) {
		if task.Attempt <= task.Data {
			return "", errors.New("not yet")
		}
		task.Emit("done", "events.done", task.Attempt)
		return "", nil
	})
	box, err := outbox.New(outbox.Config{Name: "api"})
	if err == nil {
		err = pgx.BeginFunc(t.Context(), env.Pool, func(tx pgx.Tx) error { return box.Enqueue(t.Context(), tx, "tasks.flaky", "recovers", 2) })
	}
	if err != nil {
		t.Fatal(err)
	}
	env.Submit("tasks.flaky", "never", 1000)
	env.Run()
	if got := semeltest.Emitted[int](env, "events.*"); len(got) != 1 || got[0] != 3 {
		t.Errorf("emitted %v, want [3]", got)
	}
	if got, want := fmt.Sprint(env.Parked()), `[task "never" of flaky is dead (failed): not yet]`; got != want {
		t.Errorf("parked: %s, want %s", got, want)
	}
}

func TestRunWaitsForTheLogOfACrashedWorker(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	agent(env, "idle", func(context.Context, *consumer.LongTask[int]) (string, error) { return "", nil })
	rows := make([]*message.Outgoing, 10)
	for i := range rows {
		var err error
		rows[i], err = message.Compose(t.Context(), "idle", semel.Identity{Key: fmt.Sprint(i)}, message.Draft{Subject: "events.done", Payload: []byte("1")}, message.DefaultMaxPayload)
		testenv.Must(t, err)
		rows[i].Place = message.LogPlace{Log: 1, N: int64(i + 1)}
	}
	db, err := pg.New(env.Pool, "")
	testenv.Must(t, err)
	testenv.Must(t, db.Do(t.Context(), func(b *pg.Batch) {
		b.Queue(`INSERT INTO semel.relay_logs (id, due_at) VALUES (1, now() + '3 s')`)
		message.Enqueue(b, rows)
	}))
	env.Run()
	if got := semeltest.Emitted[int](env, "events.*"); len(got) != len(rows) {
		t.Errorf("Run has returned with %d of %d messages sent", len(got), len(rows))
	}
}

type fatalRecorder struct{ *recorder }

func (r fatalRecorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

func TestRunSaysWhatKeepsTheWorkersBusy(t *testing.T) {
	t.Parallel()
	r := &recorder{T: t}
	env := semeltest.New(fatalRecorder{r})
	agent(env, "stray", func(_ context.Context, task *consumer.LongTask[int]) (string, error) {
		task.Emit("done", "nowhere.done", 1)
		return "", nil
	})
	env.Submit("tasks.stray", "k", 1)
	env.Timeout = 10 * time.Second
	done := make(chan struct{})
	go func() {
		defer close(done)
		env.Run()
	}()
	<-done
	r.want("did not come to rest", "a message to nowhere.done is unsent: no_stream")
}
