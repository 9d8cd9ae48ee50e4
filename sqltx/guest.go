package sqltx

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// typeMaps has maps of the built-in types. One is costly to make, and serves one goroutine at a time.
var typeMaps = sync.Pool{New: func() any { return pgtype.NewMap() }}

// guest runs Semel's batches in a *sql.Tx, statement by statement.
type guest struct {
	// Tx is nil. In a caller's transaction Semel uses only the methods below.
	pgx.Tx
	tx *sql.Tx
}

func (guest) Conn() *pgx.Conn { return nil }

func (g guest) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	return &batchResults{ctx: ctx, tx: g.tx, types: typeMaps.Get().(*pgtype.Map), left: b.QueuedQueries}
}

type batchResults struct {
	// BatchResults is nil, as Tx is in guest.
	pgx.BatchResults
	ctx   context.Context
	tx    *sql.Tx
	types *pgtype.Map
	left  []*pgx.QueuedQuery
}

// Close runs the statements, and their callbacks.
func (b *batchResults) Close() (err error) {
	defer typeMaps.Put(b.types)
	for err == nil && len(b.left) > 0 {
		if callback := b.left[0].Fn; callback != nil {
			err = callback(b)
		} else {
			_, err = b.Exec()
		}
	}
	return err
}

// next returns a statement with its arguments as text, which any driver can send. Semel's
// statements give each its type.
func (b *batchResults) next() (query string, args []any, err error) {
	if len(b.left) == 0 {
		return "", nil, errors.New("semel: the batch has no more statements")
	}
	q := b.left[0]
	b.left = b.left[1:]
	args = make([]any, len(q.Arguments))
	for i, arg := range q.Arguments {
		if raw, isBytes := arg.([]byte); isBytes && raw != nil {
			args[i] = raw // lib/pq would escape the text of a bytea again.
			continue
		}
		text, err := b.types.Encode(0, pgx.TextFormatCode, arg, []byte{})
		if err != nil {
			return "", nil, fmt.Errorf("semel: argument %d for database/sql: %w", i+1, err)
		}
		if text != nil {
			args[i] = string(text)
		}
	}
	return q.SQL, args, nil
}

func (b *batchResults) Exec() (tag pgconn.CommandTag, err error) {
	query, args, err := b.next()
	if err != nil {
		return tag, err
	}
	result, err := b.tx.ExecContext(b.ctx, query, args...)
	if err != nil {
		return tag, err
	}
	n, err := result.RowsAffected()
	return pgconn.NewCommandTag(fmt.Sprint("UPDATE ", n)), err
}

func (b *batchResults) Query() (pgx.Rows, error) {
	rows := b.query()
	return rows, rows.err
}

func (b *batchResults) QueryRow() pgx.Row { return firstRow{b.query()} }

func (b *batchResults) query() *guestRows {
	r := &guestRows{types: b.types}
	query, args, err := b.next()
	if err == nil {
		err = r.read(b.tx.QueryContext(b.ctx, query, args...))
	}
	r.err = err
	return r
}
