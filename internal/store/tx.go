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

// Closing starts the batch that ends a task's transaction. It fails with
// CodeTxEnded if this is no longer the transaction that TaskBatch began. A plain
// closing has one key and no lease, and needs less to be planned well.
func (s *Store) Closing(plain bool) *Batch {
	const guard = `SELECT CASE WHEN current_setting('semel.lock_timeout', true) <> '' THEN true
		ELSE {schema}.fail('` + CodeTxEnded + `') END`
	b := s.NewBatch()
	if plain {
		b.queue(guard + ` AND set_config('enable_seqscan', 'off', true) <> ''`)
	} else {
		b.queue(guard + `, ` + byIndex)
	}
	return b
}

// TakeTurn waits up to wait for the other transactions that took the turn of
// this name, in any process.
func (b *Batch) TakeTurn(name string, wait time.Duration) {
	b.queue(`SELECT set_config('lock_timeout', $1::text, true)`, millis(wait))
	b.lock(name)
}

func (b *Batch) lock(name string) {
	b.queue(`SELECT pg_advisory_xact_lock(hashtextextended($1::text, 0))`, b.store.schema+"/"+name)
}

// Begin sends a batch that starts with BEGIN.
func (s *Store) Begin(ctx context.Context, b *Batch) (*Tx, error) {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	results := conn.SendBatch(ctx, &b.batch)
	tx := &Tx{conn: conn, tx: results.Tx(), acquired: time.Now()}
	if err := results.Close(); err != nil {
		tx.End(ctx)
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

// Busy reports whether the results of a query are still being read.
func (t *Tx) Busy() bool { return t.conn.Conn().PgConn().IsBusy() }

// RestoreRole returns to the role that the transaction began with. It is a round
// trip of its own, because a batch is prepared before any of it runs.
func (t *Tx) RestoreRole(ctx context.Context) error {
	_, err := t.tx.Exec(ctx, `SELECT set_config('role', role, true) FROM current_setting('semel.role', true) AS role WHERE role <> ''`)
	return err
}

// Send runs a batch in the transaction.
func (t *Tx) Send(ctx context.Context, b *Batch) error { return b.SendOn(ctx, t.tx) }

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
	b.queue(`COMMIT`).Exec(func(tag pgconn.CommandTag) error {
		err := checkCommit(tag)
		committed = err == nil
		return err
	})
	for _, q := range opening.batch.QueuedQueries { // Copies, since pgx ties a query to its connection.
		b.batch.Queue(q.SQL, q.Arguments...).Fn = q.Fn
	}
	if err := t.Send(ctx, b); !committed {
		return nil, err
	} else if err == nil {
		next, t.conn = &Tx{conn: t.conn, tx: t.tx, acquired: t.acquired}, nil
	}
	return next, nil
}

// Held is how long the connection has been out of the pool.
func (t *Tx) Held() time.Duration { return time.Since(t.acquired) }

func (b *Batch) commit() { b.queue(`COMMIT`).Exec(checkCommit) }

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
}
