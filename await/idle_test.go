package await_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

// lastPoll notes when a pool last sent a search for due tasks or messages.
type lastPoll struct {
	answerReads
	at atomic.Int64
}

func (p *lastPoll) TraceBatchQuery(_ context.Context, _ *pgx.Conn, data pgx.TraceBatchQueryData) {
	if strings.Contains(data.SQL, "pending_by_due") || strings.Contains(data.SQL, "outbox_by_due") {
		p.at.Store(time.Now().UnixNano())
	}
}

func (r *rig) tracedPool(tracer pgx.QueryTracer) *pgxpool.Pool {
	config := r.Pool.Config()
	config.ConnConfig.Tracer = tracer
	pool, err := pgxpool.NewWithConfig(r.t.Context(), config)
	must(r.t, err)
	r.t.Cleanup(pool.Close)
	return pool
}

func TestIdleWorkerRestsItsPollsAndStillWakes(t *testing.T) {
	r := newRig(t)
	var polls lastPoll
	pool := r.tracedPool(&polls)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		_, err := await.Signal[verdict](ctx, "go", 0)
		return "woken", err
	}, func(cfg *consumer.Config) { cfg.Pool, cfg.Lease = pool, time.Minute }))
	r.submit("k", 0)
	r.waitCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'waiting'`)
	testenv.Eventually(t, "two seconds with no poll", func() bool {
		at := polls.at.Load()
		return at != 0 && time.Since(time.Unix(0, at)) > 2*time.Second
	})
	r.signal("k", "go", verdict{}, tasks.Delivered)
	r.wantResult("k", "woken")
}
