package await_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func TestTaskWithAllItsStepsUsedWaitsForItsChildren(t *testing.T) {
	r := newRig(t)
	// These stand for all its steps but two.
	r.Exec(`INSERT INTO semel.journal_waits (id, task, consumer, scope, key, hop, kind, name, answers, winner, ended_at)
		SELECT gen_random_uuid(), $1, 'jobs', '', 'k', '', 'sleep', n, '{}', 'timer', now() FROM generate_series(3, $2::int) n`,
		schema.TaskID("jobs", semel.Identity{Key: "k"}).Arg(), journal.MaxSteps)
	release := make(chan struct{})
	r.parts(func(ctx context.Context, task *job) (int, error) {
		select {
		case <-release:
		case <-ctx.Done():
		}
		return task.Data + 1, ctx.Err()
	})
	r.run(r.worker(fanOut))
	r.submit("k", 2)
	r.waitPhase("k", tasks.Waiting)
	wantEqual(t, "steps", r.Count(`SELECT count(*) FROM semel.journal_waits WHERE task = (SELECT id FROM semel.task_pending WHERE key = 'k')`), journal.MaxSteps+1)
	close(release)
	r.wantResult("k", "3")
}

// parts runs a consumer for the children of fanOut.
func (r *rig) parts(handle func(context.Context, *job) (int, error)) {
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "parts", Logger: testenv.Logger(r.t)})
	must(r.t, err)
	consumer.HandleLong(w, "tasks.part", handle)
	r.run(w)
}

// answerReads counts the statements that read children's answers for a handler.
type answerReads struct{ atomic.Int32 }

func (c *answerReads) TraceBatchQuery(_ context.Context, _ *pgx.Conn, data pgx.TraceBatchQueryData) {
	if strings.Contains(data.SQL, "state, error, round") || strings.HasPrefix(data.SQL, "SELECT id, state, CASE") {
		c.Add(1)
	}
}

func (*answerReads) TraceBatchStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	return ctx
}

func (*answerReads) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}
func (*answerReads) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData) {}
func (*answerReads) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

// oneByOne runs the children of fanOut, each of which ends when it is sent "go".
func (r *rig) oneByOne(n int) (keys []string) {
	r.parts(func(ctx context.Context, task *job) (int, error) {
		_, err := await.Signal[verdict](ctx, "go", 0)
		return task.Data, err
	})
	r.submit("k", n)
	r.waitCount(n+1, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	return testenv.Value[[]string](r.Env, `SELECT array_agg(child ORDER BY created_at) FROM semel.journal_answers WHERE kind = 'child'`)
}

func TestBranchesThatEachAwaitAChildShareOneRead(t *testing.T) {
	const children = 20
	r := newRig(t)
	var reads answerReads
	pool := r.tracedPool(&reads)
	r.run(r.worker(func(ctx context.Context, task *job) (string, error) {
		var sum atomic.Int32
		var branches []func(context.Context) error
		for i := range task.Data {
			branches = append(branches, func(ctx context.Context) error {
				n, err := await.Start[int32](ctx, fmt.Sprint("part-", i), "tasks.part", i).Result(ctx)
				sum.Add(n)
				return err
			})
		}
		err := await.Parallel(ctx, branches...)
		return fmt.Sprint(sum.Load()), err
	}, func(cfg *consumer.Config) { cfg.Pool, cfg.Lease = pool, time.Minute }))
	keys := r.oneByOne(children)
	reads.Store(0)
	r.runs.Store(0)
	for _, key := range keys {
		r.signal(key, "go", yes, tasks.Delivered)
	}
	r.wantResult("k", "190")
	// A run reads a second time if a child's commit has overtaken its first read.
	if reads, runs := reads.Load(), r.runs.Load(); reads < runs || reads > 2*runs {
		t.Errorf("%d runs read the answers %d times", runs, reads)
	}
}

func TestChildrenThatEndOneByOneAreSeldomAllRead(t *testing.T) {
	const children = 20
	r := newRig(t)
	r.Exec(`CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.rows VALUES (NEW.key); RETURN NEW; END';
		CREATE TRIGGER note AFTER UPDATE OF lacks ON semel.journal_waits FOR EACH ROW EXECUTE FUNCTION note()`)
	r.run(r.worker(fanOut))
	for _, key := range r.oneByOne(children) {
		r.signal(key, "go", yes, tasks.Delivered)
		r.waitPhase(key, tasks.Done)
		r.waitCount(0, `SELECT count(*) FROM semel.journal_wakeups`)
	}
	r.wantResult("k", "190")
	wantEqual(t, "runs", r.runs.Load(), 2)
	if reads := r.Count(`SELECT count(*) FROM rows`); reads == 0 || reads > children/2 {
		t.Errorf("all %d children were read %d times", children, reads)
	}
}
