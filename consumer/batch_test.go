package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
)

func TestBatchesShareATransactionUpToTheirSizeAndNeverMixScopes(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		for i := range 16 {
			id := fmt.Sprint("o", i/2)
			must(t, consumer.Submit(semel.WithScope(r.ctx(), fmt.Sprint(i%2)), r.JS, placeOrder, id, order{ID: id}))
		}
		size := map[mode]consumer.Option{group: consumer.GroupCommit(6), batch: consumer.BatchSize(6)}[m]
		r.run(m.handle(r.worker(m.together(12)), placeThen(func(ctx context.Context, _ pgx.Tx, task *orderTask) error {
			wantEqual(t, "the context's scope", semel.FromContext(ctx).Scope, task.Scope)
			return nil
		}), size))
		r.wantOnce(16)
		r.wantCount(1, `SELECT max(n) FROM (SELECT count(DISTINCT scope) AS n FROM orders GROUP BY tx) t`)
		if n := r.Count(`SELECT max(n) FROM (SELECT count(*) AS n FROM orders GROUP BY tx) t`); n < 2 || n > 6 {
			t.Errorf("the largest batch has %d tasks, want 2 to 6", n)
		}
	}, group, batch)
}

func TestCopiesAndConflictsInOneBatch(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.order("done", "o", "o", "done", "bad", "bad", "o")
		for range 2 {
			r.submit(placeOrder, "o", order{ID: "other"})
			r.submit(placeOrder, "done", order{ID: "other"})
		}
		r.run(m.handle(r.worker(m.together(11)), placeThen(only("bad", returning(semel.Permanent(errBroken))))))
		r.wantOnce(2)
		r.wantCount(4, `SELECT count(*) FROM semel.task_pending WHERE state = 'conflict'`)
		r.wantCount(2, `SELECT duplicates FROM semel.task_keys WHERE key = 'o'`)
		wantEqual(t, "attempts", r.waitParked("bad", "dead").Attempts, 1)
	}, group, batch, pipelined)
}

func TestLockedRowCostsABatchNoAttempt(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.Exec(`CREATE TABLE stock AS SELECT 0 AS sold`)
		other, err := r.Pool.Begin(t.Context())
		must(t, err)
		defer other.Rollback(context.Background())
		_, err = other.Exec(t.Context(), `UPDATE stock SET sold = sold + 1`)
		must(t, err)

		r.order(orderIDs(6)...)
		r.run(m.handle(r.worker(attemptsOf(1), m.together(6)), placeThen(only("o5", executing(`UPDATE stock SET sold = sold + 1`)))))
		r.waitCount(5, `SELECT count(*) FROM orders`)
		must(t, other.Commit(t.Context()))
		r.wantOnce(6)
		r.wantCount(2, `SELECT sold FROM stock`)
	}, group, batch, pipelined)
}

func TestResultsThatCannotBeStoredMakeOnlyTheirTaskDead(t *testing.T) {
	r := newRig(t)
	r.order("o0", "o1", "extra", "huge", "o2")
	w := r.worker(batch.together(5))
	consumer.HandleBatch(w, placeOrder, func(ctx context.Context, tx pgx.Tx, tasks []*orderTask) (results [][]byte, err error) {
		for _, task := range tasks {
			switch err = errors.Join(err, place(ctx, tx, task)); task.Key {
			case "extra":
				results = append(results, nil, nil)
			case "huge":
				results = append(results, make([]byte, 8<<20+1))
			default:
				results = append(results, []byte(task.Key))
			}
		}
		return results, err
	})
	r.run(w)
	r.wantParked("extra", "dead", "permanent", "2 results for 1 tasks")
	r.wantParked("huge", "dead", "permanent", "limit is 8388608")
	r.wantOnce(3)
	r.wantCount(3, `SELECT count(*) FROM semel.task_keys WHERE result = key::bytea`)
}

func TestBatchThatIsSortedInPlaceGivesNoKeyAnothersResult(t *testing.T) {
	r := newRig(t)
	r.order("e", "d", "c", "b", "a")
	w := r.worker(batch.together(5))
	consumer.HandleBatch(w, placeOrder, func(ctx context.Context, tx pgx.Tx, tasks []*orderTask) (results [][]byte, err error) {
		slices.SortFunc(tasks, func(a, b *orderTask) int { return strings.Compare(a.Key, b.Key) })
		for _, task := range tasks {
			results, err = append(results, []byte(task.Key)), errors.Join(err, place(ctx, tx, task))
		}
		return results, err
	})
	r.run(w)
	r.wantOnce(5)
	r.wantCount(5, `SELECT count(*) FROM semel.task_keys WHERE result = key::bytea`)
}

// sqlTrace counts the statements that a pool sends.
type sqlTrace struct {
	mu   sync.Mutex
	sent map[string]int
}

func (s *sqlTrace) note(sql string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sent[sql]++
}

func (s *sqlTrace) count(pattern string) (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	matcher := regexp.MustCompile("(?i)" + pattern)
	for sql, times := range s.sent {
		if matcher.MatchString(sql) {
			n += times
		}
	}
	return n
}

func (s *sqlTrace) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	s.note(data.SQL)
	return ctx
}

func (s *sqlTrace) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	for _, query := range data.Batch.QueuedQueries {
		s.note(query.SQL)
	}
	return ctx
}

func (*sqlTrace) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*sqlTrace) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*sqlTrace) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}

// NOTIFY takes one lock for the whole server at commit, and many savepoints in
// a transaction stall replicas.
func TestLargestBatchSendsNoSavepointAndNoNotify(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		trace := &sqlTrace{sent: map[string]int{}}
		traced := r.ownPool(func(config *pgxpool.Config) { config.ConnConfig.Tracer = trace })
		const tasks = 200
		r.order(orderIDs(tasks)...)
		size := map[mode]consumer.Option{group: consumer.GroupCommit(10_000), batch: consumer.BatchSize(10_000)}[m]
		r.run(m.handle(r.worker(m.together(tasks), traced),
			placeThen(only("o7", returning(semel.Permanent(errBroken)))), size))
		r.wantOnce(tasks - 1)
		wantEqual(t, "savepoints and notifications", trace.count(`savepoint|notify`), 0)
		if claims := trace.count(`INSERT INTO \S+\.task_keys`); claims == 0 || claims > tasks/4 {
			t.Errorf("%d tasks took %d claims", tasks, claims)
		}
		r.wantCount(0, `SELECT count(*) FROM pg_proc WHERE pronamespace = 'semel'::regnamespace AND prosrc ~* 'notify|exception when'`)
	}, group, batch)
}
