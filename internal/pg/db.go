package pg

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// DefaultSchema is the schema that the empty name stands for.
const DefaultSchema = "semel"

var schemaName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,63}$`)

// DB is one schema in one database.
type DB struct {
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// Records counts the keys, memos and effects that are written, and Messages those
	// that are marked sent.
	Records, Messages Growth

	pool   *pgxpool.Pool
	conns  *connections
	schema string
	// version is the schema's version that each transaction requires, or 0.
	version int
	texts   sync.Map // statement with {schema} -> statement to send
	lookout lookout
}

// New checks the schema's name. The pool may be nil if only the callers'
// transactions are used.
func New(pool *pgxpool.Pool, schema string) (*DB, error) {
	schema = cmp.Or(schema, DefaultSchema)
	if !schemaName.MatchString(schema) {
		return nil, fmt.Errorf("semel: schema name %q must be 1 to 63 letters, digits, _ or -", schema)
	}
	db := &DB{pool: pool, schema: schema}
	if pool != nil {
		db.conns = connectionsOf(pool)
	}
	return db, nil
}

// Schema is the schema's name, unquoted.
func (db *DB) Schema() string { return db.schema }

// Pool is the pool that New was given.
func (db *DB) Pool() *pgxpool.Pool { return db.pool }

// SQL puts the schema's name in place of {schema}.
func (db *DB) SQL(statement string) string {
	if text, ok := db.texts.Load(statement); ok {
		return text.(string)
	}
	text := strings.ReplaceAll(statement, "{schema}", `"`+db.schema+`"`)
	db.texts.Store(statement, text)
	return text
}

// ByIndex pins the plans of the statements after it. The queue tables are often
// empty when a plan is cached, and a sequential scan chosen then would be kept
// while they grow.
const ByIndex = `set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
	set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true)`

// Batch is statements that travel in one round trip.
type Batch struct {
	DB  *DB
	Pgx pgx.Batch
	// Pinned is set while the batch has changed the planner's settings in a
	// transaction that the user's SQL shares.
	Pinned bool
}

// NewBatch returns an empty batch.
func (db *DB) NewBatch() *Batch { return &Batch{DB: db} }

// Queue adds a statement, with the schema's name in place of {schema}.
func (b *Batch) Queue(statement string, args ...any) *pgx.QueuedQuery {
	return b.Pgx.Queue(b.DB.SQL(statement), args...)
}

// SendOn runs the batch in a transaction. For one that Semel did not begin, see [Batch.SendAsGuest].
func (b *Batch) SendOn(ctx context.Context, tx pgx.Tx) error {
	return tx.SendBatch(ctx, b.forConn(tx.Conn())).Close()
}

// OwnBatch starts the batch that opens a transaction in which only Semel's
// statements run. They rely on READ COMMITTED, whatever the database's default.
// If its client is silent for idle, Postgres ends it and frees its locks.
func (db *DB) OwnBatch(idle time.Duration) *Batch {
	b := db.BeginBatch(pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	b.Queue(ownSettings, Millis(idle))
	return b
}

var ownSettings = `SELECT set_config('idle_in_transaction_session_timeout', $1::text, true), ` + noTimeouts + `, ` + ByIndex + `, ` + Durable + `, ` + Mark(MarkOwn)

// Do runs a transaction of Semel's own in one round trip.
func (db *DB) Do(ctx context.Context, fill func(*Batch)) error {
	b := db.OwnBatch(time.Minute)
	fill(b)
	return db.ReadOnce(ctx, b)
}

// sharedLockWait is how long a statement that serves several callers waits for a
// row. After that each caller tries alone, and only one of them waits.
const sharedLockWait = 25 * time.Millisecond

// DoShared is Do for the writes of n callers.
func (db *DB) DoShared(ctx context.Context, n int, fill func(*Batch)) error {
	return db.Do(ctx, func(b *Batch) {
		if n > 1 {
			b.LimitLockWait(sharedLockWait)
		}
		fill(b)
	})
}

// OperatorWait is how long an action waits for a row that a worker has locked.
const OperatorWait = time.Second

// Now is Postgres's time.
func (db *DB) Now(ctx context.Context) (now time.Time, err error) {
	err = db.Read(ctx, func(rows pgx.Rows) error { return rows.Scan(&now) }, `SELECT clock_timestamp()`)
	return now, err
}

// BeginAction opens a transaction for an operator's action.
func (db *DB) BeginAction(ctx context.Context) (*Tx, error) {
	return db.Begin(ctx, db.OwnBatch(time.Minute))
}

// ReadOnce sends a batch that starts with BEGIN, and commits it, in one round trip.
func (db *DB) ReadOnce(ctx context.Context, b *Batch) error {
	b.queueCommit()
	tx, err := db.Begin(ctx, b)
	if err == nil {
		tx.End(ctx)
	}
	return err
}

// Read runs one query, planned freely, and calls scan for each of its rows. Compiling
// a query with many subqueries takes far longer than running it, so JIT is off.
func (db *DB) Read(ctx context.Context, scan func(pgx.Rows) error, statement string, args ...any) error {
	b := db.BeginBatch(pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	b.Queue(`SELECT set_config('jit', 'off', true), ` + noTimeouts)
	Each(b.Queue(statement, args...), scan)
	return db.ReadOnce(ctx, b)
}

// Ping reports whether Postgres answers.
func (db *DB) Ping(ctx context.Context) error { return db.Do(ctx, func(*Batch) {}) }
