package await_test

import (
	"context"
	"flag"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "6") // These tests mostly wait for timers.
	testenv.Main(m)
}

type (
	job     = consumer.LongTask[int]
	handler = func(ctx context.Context, task *job) (string, error)
	verdict struct {
		Approved bool `json:"approved"`
	}
)

var yes, no = verdict{Approved: true}, verdict{}

// rig is a migrated database with the streams TASKS and EVENTS, and a table of
// the endings that its workers' hook has seen.
type rig struct {
	*testenv.Env
	t     *testing.T
	tasks *tasks.Client
	// runs counts the calls of the handler for tasks.job, calls those of charge, and
	// undos those of its Undo.
	runs, calls, undos atomic.Int32
	charge             effect.Effect[int, int]
}

func newRig(t *testing.T) *rig {
	t.Helper()
	t.Parallel()
	r := &rig{Env: testenv.NewMigrated(t), t: t}
	r.Exec(`CREATE TABLE endings (key text, outcome text, reason text); CREATE TABLE rows (key text)`)
	r.Stream("TASKS", "tasks.>")
	r.Stream("EVENTS", "events.>")
	var err error
	r.tasks, err = tasks.New(tasks.Config{Pool: r.Pool})
	must(t, err)
	r.charge = effect.Effect[int, int]{
		Name: "charge",
		Call: func(_ context.Context, _ string, cents int) (int, error) { r.calls.Add(1); return cents, nil },
		Undo: func(context.Context, string, int, int) error { r.undos.Add(1); return nil },
	}
	return r
}

// worker has handle for tasks.job. Any attempt that a task spends makes it dead.
func (r *rig) worker(handle handler, edits ...func(*consumer.Config)) *consumer.Worker {
	cfg := consumer.Config{
		Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "jobs", Logger: testenv.Logger(r.t), Lease: testenv.Lease,
		IdleTimeout: testenv.Timeout, MaxAttempts: 1, Effects: []effect.Declared{r.charge},
		OnEnd: func(ctx context.Context, tx pgx.Tx, task consumer.EndedTask) error {
			_, err := tx.Exec(ctx, `INSERT INTO endings VALUES ($1, $2, $3)`, task.Identity.Key, task.Outcome, task.Reason)
			return err
		},
	}
	for _, edit := range edits {
		edit(&cfg)
	}
	w, err := consumer.New(cfg)
	must(r.t, err)
	consumer.HandleLong(w, "tasks.job", func(ctx context.Context, task *job) (string, error) {
		r.runs.Add(1)
		return handle(ctx, task)
	})
	return w
}

func (r *rig) run(w *consumer.Worker) (stop func()) { return r.runIn(context.Background(), w) }

func (r *rig) runIn(ctx context.Context, w *consumer.Worker) (stop func()) {
	stop = r.Go(ctx, w.Run)
	testenv.Eventually(r.t, "the worker is running", func() bool { return w.Health() == nil })
	return stop
}

func (r *rig) submit(key string, n int) {
	r.t.Helper()
	must(r.t, consumer.Submit(r.t.Context(), r.JS, "tasks.job", key, n))
}

func (r *rig) waitPhase(key string, phase tasks.Phase) (state tasks.State) {
	r.t.Helper()
	testenv.Eventually(r.t, key+" is "+string(phase), func() bool {
		var err error
		state, err = r.tasks.State(r.t.Context(), key)
		must(r.t, err)
		if state.Phase == tasks.Dead && phase != tasks.Dead {
			r.t.Fatalf("%s is dead: %s", key, state.Error)
		}
		return state.Phase == phase
	})
	return state
}

func (r *rig) wantResult(key, want string) {
	r.t.Helper()
	wantEqual(r.t, "the result of "+key, string(r.waitPhase(key, tasks.Done).Result), `"`+want+`"`)
}

func (r *rig) signal(key, name string, payload verdict, want tasks.Status) {
	r.t.Helper()
	receipt, err := r.tasks.Signal(r.t.Context(), nil, key, name, payload)
	must(r.t, err)
	wantEqual(r.t, "the receipt of "+name, receipt.Status, want)
}

func (r *rig) cancel(key string, want tasks.Status) {
	r.t.Helper()
	receipt, err := r.tasks.Cancel(r.t.Context(), nil, key, "withdrawn")
	must(r.t, err)
	wantEqual(r.t, "the receipt of the cancel", receipt.Status, want)
}

func (r *rig) begin(level pgx.TxIsoLevel) pgx.Tx {
	r.t.Helper()
	tx, err := r.Pool.BeginTx(r.t.Context(), pgx.TxOptions{IsoLevel: level})
	must(r.t, err)
	r.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

// pass moves every deadline closer.
func (r *rig) pass(d time.Duration) {
	r.Exec(`WITH w AS (UPDATE semel.journal_waits SET deadline = deadline - $1::interval)
		UPDATE semel.task_pending SET due_at = greatest(due_at - $1::interval, now()) WHERE state = 'waiting' AND due_at IS NOT NULL`, d)
}

func (r *rig) operate(action admin.Action, key string) {
	r.t.Helper()
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(r.t, err)
	testenv.Eventually(r.t, string(action)+" applies", func() bool {
		result, err := operator.Do(r.t.Context(), admin.Request{Action: action, Filter: admin.Filter{Key: key}, Actor: "test"})
		must(r.t, err)
		return result.Applied > 0
	})
}

func (r *rig) waitCount(want int, sql string, args ...any) {
	r.t.Helper()
	testenv.Eventually(r.t, sql, func() bool { return r.Count(sql, args...) == want })
}

func (r *rig) endings(key string) string {
	return testenv.Value[string](r.Env, `SELECT coalesce(string_agg(outcome, ' '), '') FROM endings WHERE key = $1`, key)
}

var must = testenv.Must

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
