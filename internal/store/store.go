// Package store holds all of Semel's SQL, one file for each table.
//
// Every statement names its schema, casts its parameters and sets nothing for
// longer than a transaction, so that it works through a transaction pooler and
// in each of pgx's query modes. Row locks are taken on keys first, then on
// pending, then on effects.
package store

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// DefaultSchema is the schema that the empty name stands for.
const DefaultSchema = "semel"

var schemaName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,63}$`)

// Store is one schema in one database.
type Store struct {
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// Records counts the keys, memos and effects that are written, and Messages those
	// that are marked sent.
	Records, Messages Growth

	pool   *pgxpool.Pool
	conns  *connections
	schema string
	texts  sync.Map // statement with {schema} -> statement to send
}

// New checks the schema's name. The pool may be nil if only the callers'
// transactions are used.
func New(pool *pgxpool.Pool, schema string) (*Store, error) {
	schema = cmp.Or(schema, DefaultSchema)
	if !schemaName.MatchString(schema) {
		return nil, fmt.Errorf("semel: schema name %q must be 1 to 63 letters, digits, _ or -", schema)
	}
	s := &Store{pool: pool, schema: schema}
	if pool != nil {
		s.conns = connectionsOf(pool)
	}
	return s, nil
}

// Schema is the schema's name, unquoted.
func (s *Store) Schema() string { return s.schema }

// Pool is the pool that New was given.
func (s *Store) Pool() *pgxpool.Pool { return s.pool }

// SQL puts the schema's name in place of {schema}.
func (s *Store) SQL(statement string) string {
	if text, ok := s.texts.Load(statement); ok {
		return text.(string)
	}
	text := strings.ReplaceAll(statement, "{schema}", `"`+s.schema+`"`)
	s.texts.Store(statement, text)
	return text
}

// byIndex pins the plans of the statements after it. The queue tables are often
// empty when a plan is cached, and a sequential scan chosen then would be kept
// while they grow.
const byIndex = `set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
	set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true)`

// Batch is statements that travel in one round trip.
type Batch struct {
	store *Store
	batch pgx.Batch
	// pinned is set while the batch has changed the planner's settings in a
	// transaction that the user's SQL shares.
	pinned bool
}

// NewBatch returns an empty batch.
func (s *Store) NewBatch() *Batch { return &Batch{store: s} }

func (b *Batch) queue(statement string, args ...any) *pgx.QueuedQuery {
	return b.batch.Queue(b.store.SQL(statement), args...)
}

// SendOn runs the batch in a caller's transaction.
func (b *Batch) SendOn(ctx context.Context, tx pgx.Tx) error {
	return tx.SendBatch(ctx, b.forConn(tx.Conn())).Close()
}

// own starts the batch that opens a transaction in which only Semel's
// statements run. They rely on READ COMMITTED, whatever the database's default.
// If its client is silent for idle, Postgres ends it and frees its locks.
func (s *Store) own(idle time.Duration) *Batch {
	b := s.NewBatch()
	b.batch.BeginTx(pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	b.queue(`SELECT set_config('idle_in_transaction_session_timeout', $1::text, true), `+noTimeouts+`, `+byIndex, millis(idle))
	return b
}

// do runs a transaction of Semel's own in one round trip.
func (s *Store) do(ctx context.Context, fill func(*Batch)) error {
	b := s.own(time.Minute)
	fill(b)
	b.commit()
	tx, err := s.Begin(ctx, b)
	if err == nil {
		tx.End(ctx)
	}
	return err
}

// sharedLockWait is how long a statement that serves several callers waits for a
// row. After that each caller tries alone, and only one of them waits.
const sharedLockWait = 25 * time.Millisecond

// doShared is do for the writes of n callers.
func (s *Store) doShared(ctx context.Context, n int, fill func(*Batch)) error {
	return s.do(ctx, func(b *Batch) {
		if n > 1 {
			b.limitLockWait(sharedLockWait)
		}
		fill(b)
	})
}

// millis writes a timeout as Postgres reads it, where 0 would mean none.
func millis(d time.Duration) string {
	return strconv.FormatInt(min(max(d.Milliseconds(), 1), 1<<31-1), 10)
}

// each calls scan for every row of a queued query.
func each(q *pgx.QueuedQuery, scan func(pgx.Rows) error) {
	q.Query(func(rows pgx.Rows) error {
		for rows.Next() {
			if err := scan(rows); err != nil {
				return err
			}
		}
		return rows.Err()
	})
}

// returnedIDs gives read the ids that a queued query returns, one in each row.
func returnedIDs(q *pgx.QueuedQuery, read func(map[ID]bool)) {
	q.Query(func(rows pgx.Rows) error {
		var id ID
		ids := map[ID]bool{}
		_, err := pgx.ForEachRow(rows, []any{&id}, func() error {
			ids[id] = true
			return nil
		})
		read(ids)
		return err
	})
}
