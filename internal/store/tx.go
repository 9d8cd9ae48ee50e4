package store

import (
	"context"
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

// TaskSettings shape a transaction that a handler shares.
type TaskSettings struct {
	Isolation pgx.TxIsoLevel
	// Idle is how long the client may be silent before Postgres ends the
	// transaction, which frees the keys of a frozen worker.
	Idle time.Duration
	// ClaimWait is how long a claim waits for a key that is locked elsewhere.
	ClaimWait time.Duration
	// SaveRole makes RestoreRole work.
	SaveRole bool
}

// taskSettings saves the session's lock timeout, for Claimed to put back, and
// sets the claim's own and the idle timeout from two parameters. It is always
// true, so that it can stand in a WHERE.
func taskSettings(claimWait, idle string) string {
	return `CASE WHEN set_config('semel.lock_timeout', current_setting('lock_timeout'), true) <> '' THEN
		set_config('lock_timeout', ` + claimWait + `::text, true) <> '' AND
		set_config('idle_in_transaction_session_timeout', ` + idle + `::text, true) <> '' END`
}

var setTask = `SELECT ` + taskSettings("$1", "$2")

// TaskBatch starts the batch that opens a task's transaction.
func (s *Store) TaskBatch(settings TaskSettings) *Batch {
	b := s.beginTask(settings)
	b.queue(setTask, millis(settings.ClaimWait), millis(settings.Idle))
	return b
}

func (s *Store) beginTask(settings TaskSettings) *Batch {
	b := s.NewBatch()
	b.batch.BeginTx(pgx.TxOptions{IsoLevel: settings.Isolation})
	if settings.SaveRole {
		b.queue(`SELECT set_config('semel.role', current_setting('role'), true)`)
	}
	return b
}

// sameTransaction fails with CodeTxEnded if this is no longer the transaction that
// TaskBatch began.
const sameTransaction = `CASE WHEN current_setting('semel.lock_timeout', true) <> '' THEN true ELSE {schema}.fail('` + CodeTxEnded + `') END`

// Closing starts the batch that ends a task's transaction. It fails with
// CodeTxEnded if the handler has ended that. Its statements are planned by index,
// and the user's settings are back before COMMIT runs the deferred triggers.
func (s *Store) Closing() *Batch {
	b := s.NewBatch()
	b.queue(`SELECT ` + sameTransaction + `, ` + pinPlans)
	b.pinned = true
	return b
}

// ByIndex starts a batch for a transaction that the user's SQL shares. Its
// statements are planned by index, and sending it puts the settings back.
func (s *Store) ByIndex() *Batch {
	b := s.NewBatch()
	b.queue(`SELECT ` + pinPlans)
	b.pinned = true
	return b
}

func (b *Batch) unpin() {
	if b.pinned {
		b.pinned = false
		b.queue(`SELECT ` + unpinPlans)
	}
}

// pinPlans is byIndex for a transaction whose settings unpinPlans must put back.
const (
	pinPlans = `CASE WHEN set_config('semel.plans', concat_ws(' ', current_setting('enable_seqscan'), current_setting('enable_bitmapscan'),
		current_setting('jit'), current_setting('plan_cache_mode')), true) <> '' THEN concat(` + byIndex + `) END`
	unpinPlans = `set_config('enable_seqscan', saved[1], true), set_config('enable_bitmapscan', saved[2], true),
		set_config('jit', saved[3], true), set_config('plan_cache_mode', saved[4], true)
		FROM string_to_array(current_setting('semel.plans'), ' ') AS saved`
)

// TakeTurn waits up to wait for the other transactions that took the turn of
// this name, in any process.
func (b *Batch) TakeTurn(name string, wait time.Duration) {
	b.limitLockWait(wait)
	b.lock(name)
}

func (b *Batch) limitLockWait(wait time.Duration) {
	b.queue(`SELECT set_config('lock_timeout', $1::text, true)`, millis(wait))
}

const takeLock = `SELECT pg_advisory_xact_lock(hashtextextended($1::text, 0))`

func (b *Batch) lock(name string) { b.queue(takeLock, b.store.schema+"/"+name) }

// Begin sends a batch that starts with BEGIN.
func (s *Store) Begin(ctx context.Context, b *Batch) (*Tx, error) {
	conn, err := s.acquire(ctx)
	if err != nil {
		s.closeIdleAfterSilence(ctx, err)
		return nil, err
	}
	results := conn.SendBatch(ctx, b.forConn(conn.Conn()))
	tx := &Tx{conns: s.conns, conn: conn, tx: results.Tx(), acquired: time.Now()}
	if err := results.Close(); err != nil {
		tx.End(ctx)
		s.closeReadOnly(err)
		s.closeIdleAfterSilence(ctx, err)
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

// RestoreRole returns to the role that the transaction began with. It is a round
// trip of its own, because a batch is prepared before any of it runs.
func (t *Tx) RestoreRole(ctx context.Context) error {
	_, err := t.tx.Exec(ctx, `SELECT set_config('role', role, true) FROM current_setting('semel.role', true) AS role WHERE role <> ''`)
	return err
}

// Send runs a batch in the transaction.
func (t *Tx) Send(ctx context.Context, b *Batch) error {
	b.unpin()
	return b.SendOn(ctx, t.tx)
}

// Commit sends the batch and COMMIT together.
func (t *Tx) Commit(ctx context.Context, b *Batch) error {
	b.commit()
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
	b.queue(`COMMIT`).Exec(func(tag pgconn.CommandTag) error {
		err := checkCommit(tag)
		committed = err == nil
		return err
	})
	for _, q := range opening.batch.QueuedQueries { // Copies, since pgx ties a query to its connection.
		b.batch.Queue(q.SQL, q.Arguments...).Fn = q.Fn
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

func (b *Batch) commit() {
	b.unpin()
	b.queue(`COMMIT`).Exec(checkCommit)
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

// Ping reports whether Postgres answers.
func (s *Store) Ping(ctx context.Context) error { return s.do(ctx, func(*Batch) {}) }
