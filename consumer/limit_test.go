package consumer_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

// quota is a provider behind a limit.
type quota struct {
	effect.Limit
	// during, if set, is called in each call.
	during func()
	runs   atomic.Int32

	mu sync.Mutex
	// served has the number of each order, as its call started.
	served []int
}

func (q *quota) call(ctx context.Context, task *longTask) error {
	q.runs.Add(1)
	_, err := effect.LimitedMemo(ctx, q.Limit, "plan", func(context.Context) (int, error) {
		n, err := strconv.Atoi(task.Key[1:])
		q.mu.Lock()
		q.served = append(q.served, n)
		q.mu.Unlock()
		if q.during != nil {
			q.during()
		}
		return n, err
	})
	return err
}

// waitServed returns the first n calls.
func (q *quota) waitServed(t *testing.T, n int) (served []int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(n, " calls are made"), func() bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		served = slices.Clone(q.served)
		return len(served) >= n
	})
	return served[:n]
}

const inLine = `SELECT count(*) FROM semel.task_pending WHERE state = 'retrying' AND reason = 'limited'`

func TestABacklogOnALimitLeavesLanesForOtherTasks(t *testing.T) {
	r := newRig(t)
	q := &quota{Limit: effect.Limit{Name: "model", PerSecond: 5}}
	r.order(orderIDs(200)...)
	w := r.longWorker(q.call, concurrencyOf(8)) // Every lane's turn would be near enough to wait for.
	consumer.Handle(w, "tasks.other", func(context.Context, pgx.Tx, *orderTask) (int, error) {
		q.mu.Lock()
		defer q.mu.Unlock()
		return len(q.served), nil
	})
	r.run(w)
	before, err := consumer.SubmitAndWait[int](r.ctx(), r.JS, "tasks.other", "other", order{})
	must(t, err)
	if before > 125 {
		t.Errorf("a task with no limit ran only after %d of 200 limited calls", before)
	}
}

// patientAsks notes the tasks that tell a limit that they would wait two seconds for it.
type patientAsks struct {
	ledgerReads
	mu      sync.Mutex
	waiting map[string]bool
}

func (p *patientAsks) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, q := range data.Batch.QueuedQueries {
		if strings.Contains(q.SQL, "'too far'") && slices.Contains(q.Arguments, any(2*time.Second)) {
			p.waiting[semel.FromContext(ctx).Key] = true
		}
	}
	return ctx
}

func TestAQuarterOfTheLanesWaitInPlace(t *testing.T) {
	r, asks := newRig(t), &patientAsks{waiting: map[string]bool{}}
	config := r.Pool.Config()
	config.ConnConfig.Tracer = asks
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	t.Cleanup(pool.Close)
	answered := make(chan struct{})
	defer close(answered)
	q := &quota{Limit: effect.Limit{Name: "bank", AtOnce: 1}, during: func() { <-answered }}
	r.order(orderIDs(16)...)
	r.run(r.longWorker(q.call, concurrencyOf(16), func(cfg *consumer.Config) { cfg.Pool = pool }))
	r.waitCount(15, inLine)
	asks.mu.Lock()
	defer asks.mu.Unlock()
	if n := len(asks.waiting); n == 0 || n > 4 {
		t.Errorf("%d of 16 lanes waited in place", n)
	}
}

func TestCancelledTasksLeaveTheLine(t *testing.T) {
	r := newRig(t)
	q := &quota{Limit: effect.Limit{Name: "model", PerSecond: 5}}
	r.Exec(`INSERT INTO semel.journal_limits (name, scope, closed_until) VALUES ('model', '', now() + '1 hour')`)
	ids := orderIDs(103)
	r.order(ids[:100]...)
	r.run(r.longWorker(q.call))
	r.waitCount(100, inLine)
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	must(t, err)
	for _, id := range ids[:99] {
		_, err := client.Cancel(r.ctx(), nil, id, "not needed")
		must(t, err)
	}
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending`)
	r.Exec(`UPDATE semel.journal_limits SET closed_until = NULL`)
	r.order(ids[100:]...)
	served := q.waitServed(t, 4)
	slices.Sort(served)
	wantEqual(t, "calls", fmt.Sprint(served), "[99 100 101 102]")
}

func TestALimitThatIsOverrunServesTheOldestFirst(t *testing.T) {
	r := newRig(t)
	q := &quota{Limit: effect.Limit{Name: "model", PerSecond: 10}}
	for range 2 {
		r.run(r.longWorker(q.call, concurrencyOf(8)))
	}
	arrivals := time.NewTicker(25 * time.Millisecond)
	defer arrivals.Stop()
	for _, id := range orderIDs(160) {
		<-arrivals.C
		r.order(id)
	}
	// Tasks that start together may pass each other, but none is left behind.
	served := q.waitServed(t, 60)
	for n := range 35 {
		if !slices.Contains(served, n) {
			t.Fatalf("order %d is not among the first calls, which are %v", n, served)
		}
	}
}

func TestAFreedPermitWakesOneTask(t *testing.T) {
	r := newRig(t)
	const backlog = 80
	parked := make(chan struct{})
	q := &quota{Limit: effect.Limit{Name: "exports", AtOnce: 2}, during: func() { <-parked; time.Sleep(40 * time.Millisecond) }}
	r.order(orderIDs(backlog)...)
	r.run(r.longWorker(q.call, concurrencyOf(256)))
	r.waitCount(backlog-2, inLine)
	close(parked)
	served := q.waitServed(t, backlog)
	if runs := q.runs.Load(); runs >= backlog*5/2 {
		t.Errorf("%d calls took %d runs", backlog, runs)
	}
	for i, n := range served[2:] {
		if n > i+10 {
			t.Fatalf("order %d went before older ones: %v", n, served)
		}
	}
}

func TestALineGoesOnWithoutAConsumerThatIsGone(t *testing.T) {
	r := newRig(t)
	q := &quota{Limit: effect.Limit{Name: "exports", AtOnce: 1}}
	r.Exec(`INSERT INTO semel.journal_permits VALUES ('exports', '', gen_random_uuid(), now() + '1 hour')`)
	r.order(orderIDs(30)...)
	stop := r.run(r.longWorker(q.call, concurrencyOf(3), func(cfg *consumer.Config) { cfg.Name = "gone" }))
	r.waitCount(30, inLine)
	stop()
	r.run(r.longWorker(q.call, concurrencyOf(3), func(cfg *consumer.Config) { cfg.Alongside = []string{"gone"} }))
	r.waitCount(60, inLine)
	r.Exec(`UPDATE semel.journal_permits SET expires_at = now()`) // As that of a dead copy does, with no word to the line.
	q.waitServed(t, 30)
}

func TestATaskWithManyLimitedBranchesEnds(t *testing.T) {
	r := newRig(t)
	var calls atomic.Int32
	r.order("o1", "o2")
	r.run(r.longWorker(func(ctx context.Context, _ *longTask) error {
		var branches sync.WaitGroup
		for i := range 8 {
			branches.Go(func() {
				_, _ = effect.LimitedMemo(ctx, effect.Limit{Name: "model", PerSecond: 10, AtOnce: 2}, fmt.Sprint(i), func(context.Context) (int32, error) {
					return calls.Add(1), nil
				})
			})
		}
		branches.Wait()
		return nil
	}, concurrencyOf(2)))
	r.waitCount(2, `SELECT count(*) FROM orders`)
	wantEqual(t, "calls", calls.Load(), 16)
}
