package pg

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Tx is a transaction whose BEGIN and COMMIT travel with other statements. It
// holds a connection until End.
type Tx struct {
	conns    *connections
	conn     *pgxpool.Conn
	tx       pgx.Tx
	acquired time.Time
}

// ByIndex starts a batch for a transaction that the user's SQL shares. Its
// statements are planned by index, and sending it puts the settings back.
func (db *DB) ByIndex() *Batch {
	b := db.NewBatch()
	b.Queue(`SELECT ` + PinPlans)
	b.Pinned = true
	return b
}

// WithPins has the statements that fill queues planned by index, in a batch whose others are not.
func (b *Batch) WithPins(fill func()) {
	b.Queue(`SELECT ` + PinPlans)
	b.Pinned = true
	fill()
	b.unpin()
}

func (b *Batch) unpin() {
	if b.Pinned {
		b.Pinned = false
		b.Queue(`SELECT ` + unpinPlans)
	}
}

// PinPlans is ByIndex for a transaction whose settings unpinPlans must put back.
const (
	PinPlans = `CASE WHEN set_config('semel.plans', concat_ws(' ', current_setting('enable_seqscan'), current_setting('enable_bitmapscan'),
		current_setting('jit'), current_setting('plan_cache_mode')), true) <> '' THEN concat(` + ByIndex + `) END`
	unpinPlans = `set_config('enable_seqscan', saved[1], true), set_config('enable_bitmapscan', saved[2], true),
		set_config('jit', saved[3], true), set_config('plan_cache_mode', saved[4], true)
		FROM string_to_array(current_setting('semel.plans'), ' ') AS saved`
)

// LimitLockWait bounds each wait for a lock in the rest of the transaction.
func (b *Batch) LimitLockWait(wait time.Duration) {
	b.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, Millis(wait))
}

// TakeLock is the statement of [Batch.Lock].
const TakeLock = `SELECT pg_advisory_xact_lock(hashtextextended($1::text, 0))`

// Lock takes the schema's advisory lock of this name, until the transaction ends.
func (b *Batch) Lock(name string) { b.Queue(TakeLock, b.DB.schema+"/"+name) }

// LockAll is Lock for any number of names. It takes them in one order everywhere.
func (b *Batch) LockAll(names []string) {
	if len(names) > 0 {
		b.Queue(`SELECT pg_advisory_xact_lock(hashtextextended($1::text || name, 0)) FROM unnest($2::text[]) AS name`,
			b.DB.schema+"/", slices.Sorted(slices.Values(names)))
	}
}

// Begin sends a batch that starts with BEGIN.
func (db *DB) Begin(ctx context.Context, b *Batch) (*Tx, error) {
	conn, err := db.acquire(ctx)
	if err != nil {
		db.closeIdleAfterSilence(ctx, err)
		return nil, err
	}
	results := conn.SendBatch(ctx, b.forConn(conn.Conn()))
	tx := &Tx{conns: db.conns, conn: conn, tx: results.Tx(), acquired: time.Now()}
	if err := results.Close(); err != nil {
		tx.End(ctx)
		db.closeReadOnly(err)
		db.closeIdleAfterSilence(ctx, err)
		return nil, explain(err)
	}
	return tx, nil
}

// Pgx is the transaction for a handler's statements.
func (t *Tx) Pgx() pgx.Tx { return t.tx }

// Status is 'T' while the transaction is usable, 'E' after a failed statement,
// 'I' once it has ended, and 0 if the connection is gone.
func (t *Tx) Status() byte {
	if t.conn == nil || t.conn.Conn().IsClosed() {
		return 0
	}
	return t.conn.Conn().PgConn().TxStatus()
}

// Send runs a batch in the transaction.
func (t *Tx) Send(ctx context.Context, b *Batch) error {
	b.unpin()
	return b.SendOn(ctx, t.tx)
}

// Commit sends the batch and COMMIT together.
func (t *Tx) Commit(ctx context.Context, b *Batch) error {
	b.queueCommit()
	return t.Send(ctx, b)
}

// CommitAndBegin is Commit, followed in the same round trip by opening, which
// starts with BEGIN. The error is the commit's alone. If opening ran too, the
// connection passes to next; if not, opening can still be given to Begin.
//
// COMMIT AND CHAIN would save a statement, but older minor releases of Postgres
// get it wrong after a savepoint that was not released.
func (t *Tx) CommitAndBegin(ctx context.Context, b, opening *Batch) (next *Tx, err error) {
	committed := false
	b.unpin()
	b.Queue(`COMMIT`).Exec(func(tag pgconn.CommandTag) error {
		err := checkCommit(tag)
		committed = err == nil
		return err
	})
	for _, q := range opening.Pgx.QueuedQueries { // Copies, since pgx ties a query to its connection.
		b.Pgx.Queue(q.SQL, q.Arguments...).Fn = q.Fn
	}
	err = t.Send(ctx, b)
	if !committed {
		return nil, err
	}
	if err == nil {
		next, t.conn = &Tx{conns: t.conns, conn: t.conn, tx: t.tx, acquired: t.acquired}, nil
	}
	return next, nil
}

// Held is how long the connection has been out of the pool.
func (t *Tx) Held() time.Duration { return time.Since(t.acquired) }

func (b *Batch) queueCommit() {
	b.unpin()
	b.Queue(`COMMIT`).Exec(checkCommit)
}

func checkCommit(tag pgconn.CommandTag) error {
	if tag.String() != "COMMIT" {
		return pgx.ErrTxCommitRollback
	}
	return nil
}

// End rolls back what is not committed, and returns the connection. It may be
// called again.
func (t *Tx) End(ctx context.Context) {
	if t.conn == nil {
		return
	}
	if status := t.Status(); status == 'T' || status == 'E' {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		_, _ = t.conn.Exec(ctx, "ROLLBACK") // If this fails, the pool closes the connection.
		cancel()
	}
	t.conn.Release()
	t.conn = nil
	t.conns.all.Leave()
}

// Sever ends the transaction while another goroutine may still be using it. Its
// statement is cancelled, its socket closed, and its place in the pool freed.
func (t *Tx) Sever(ctx context.Context) {
	if t.conn == nil {
		return
	}
	conn := t.conn.Hijack().PgConn()
	t.conn = nil
	t.conns.all.Leave()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	// If neither reaches the server, its idle timeout ends the transaction.
	_ = conn.CancelRequest(ctx)
	_ = conn.Conn().Close()
}
