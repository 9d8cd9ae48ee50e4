package pg

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/kit/pace"
)

// connections is what all of Semel's users of one pool share.
type connections struct {
	// tasks is for handlers' transactions, memos and effects. It leaves one
	// connection to leases and the relay.
	tasks Line
	// all is for every transaction. It has a size only while Postgres allows fewer
	// connections than the pool would open.
	all Line

	// allowed is how many connections Postgres is thought to allow, or 0 for all.
	allowed atomic.Int64

	mu                    sync.Mutex
	tryMore               *pace.Backoff
	trying                bool // allowed was raised since the last refusal
	tryAt, warned, closed time.Time
	closedIdle            time.Time
}

// pools holds each pool's connections for as long as the pool exists.
var pools sync.Map // weak.Pointer[pgxpool.Pool] -> *connections

func connectionsOf(pool *pgxpool.Pool) *connections {
	c := &connections{tryMore: pace.NewBackoff(100*time.Millisecond, 30*time.Second)}
	c.allow(pool, 0)
	key := weak.Make(pool)
	known, ok := pools.LoadOrStore(key, c)
	if !ok {
		runtime.AddCleanup(pool, func(key weak.Pointer[pgxpool.Pool]) { pools.Delete(key) }, key)
	}
	return known.(*connections)
}

// TaskLine is the line for connections that are used on a task's behalf. All
// stores on one pool have the same.
func (db *DB) TaskLine() *Line { return &db.conns.tasks }

func (c *connections) allow(pool *pgxpool.Pool, n int) {
	most := int(pool.Stat().MaxConns())
	if n >= most {
		n = 0
	}
	c.allowed.Store(int64(n))
	c.tasks.resize(max(1, cmp.Or(n, most)-1))
	c.all.resize(cmp.Or(n, math.MaxInt))
}

func opened(pool *pgxpool.Pool) int {
	stat := pool.Stat()
	return int(stat.AcquiredConns() + stat.IdleConns())
}

// acquire takes a connection, which release gives back. If Postgres refuses one
// more, it waits for one of those that the pool has.
func (db *DB) acquire(ctx context.Context) (*pgxpool.Conn, error) {
	const tooManyConnections = "53300"
	for {
		db.tryMoreConnections()
		if _, err := db.conns.all.Enter(ctx, nil, time.Minute); err != nil {
			return nil, err
		}
		conn, err := db.pool.Acquire(ctx)
		if err == nil {
			return conn, nil
		}
		makeDo := Code(err) == tooManyConnections && db.makeDo(err)
		db.conns.all.Leave()
		// The pool's other users may hold all that it has, so the line alone could spin.
		if !makeDo || !pace.Sleep(ctx, 100*time.Millisecond) {
			return nil, err
		}
	}
}

// makeDo keeps Semel to the connections that the pool has, if it has any.
func (db *DB) makeDo(refusal error) bool {
	c := db.conns
	c.mu.Lock()
	defer c.mu.Unlock()
	n := opened(db.pool)
	if n == 0 {
		return false
	}
	if c.trying || c.allowed.Load() == 0 {
		c.trying, c.tryAt = false, time.Now().Add(c.tryMore.Next())
	}
	c.allow(db.pool, n)
	if time.Since(c.warned) > 5*time.Minute {
		c.warned = time.Now()
		cmp.Or(db.Logger, slog.Default()).Warn("semel: Postgres allows fewer connections than the pool's size; going on with those that are open",
			"open", n, "pool_size", db.pool.Stat().MaxConns(), "error", refusal)
	}
	return true
}

// tryMoreConnections allows one more now and then, since a limit can be lifted
// and others' connections can close.
func (db *DB) tryMoreConnections() {
	c := db.conns
	if c.allowed.Load() == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	allowed := int(c.allowed.Load())
	if allowed == 0 || time.Now().Before(c.tryAt) || opened(db.pool) < allowed {
		return
	}
	if c.trying { // The last one was granted.
		c.tryMore.Reset()
	}
	c.trying, c.tryAt = true, time.Now().Add(100*time.Millisecond)
	c.allow(db.pool, allowed+1)
}

// closeReadOnly empties the pool when a session refuses to write. After a
// failover such sessions would stay for the pool's MaxConnLifetime, though new
// ones can write.
func (db *DB) closeReadOnly(err error) {
	const readOnlyTransaction = "25006"
	if Code(err) != readOnlyTransaction {
		return
	}
	c := db.conns
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.closed) > time.Second {
		c.closed = time.Now()
		db.pool.Reset()
	}
}

// closeIdleAfterSilence pings the idle connections when one has not answered in time, and
// closes those that are silent too. A firewall or a failover that has lost one has lost them
// all, and finding that out would take a timeout for each. But the time may only have been a
// caller's short deadline, or a wait for a lock.
func (db *DB) closeIdleAfterSilence(ctx context.Context, err error) {
	const atMostEvery = 5 * time.Second
	if !errors.Is(err, context.DeadlineExceeded) {
		return
	}
	c := db.conns
	c.mu.Lock()
	due := time.Since(c.closedIdle) > atMostEvery
	if due {
		c.closedIdle = time.Now()
	}
	c.mu.Unlock()
	if !due {
		return
	}
	ctx = context.WithoutCancel(ctx)
	taking, cancel := context.WithTimeout(ctx, pingWait)
	defer cancel()
	for _, conn := range db.pool.AcquireAllIdle(taking) {
		go closeIfSilent(ctx, conn)
	}
}

const pingWait = 2 * time.Second

func closeIfSilent(ctx context.Context, conn *pgxpool.Conn) {
	ctx, cancel := context.WithTimeout(ctx, pingWait)
	defer cancel()
	if conn.Ping(ctx) == nil {
		conn.Release()
		return
	}
	_ = conn.Hijack().PgConn().Conn().Close() // Released, it would keep its place while pgx tries to cancel the ping.
}
