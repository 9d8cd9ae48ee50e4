package pg

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// NewestDue is for [Watch.Newest]. rows is a FROM and a WHERE that fit an index of due times.
func NewestDue(rows string) string {
	return `(SELECT max(due_at) ` + rows + ` AND due_at BETWEEN ` + CursorLimit + ` AND now())`
}

// AnyDue is for [Watch.Anything]. It looks ahead, so that a poll learns of a timer in time to keep it exactly.
func AnyDue(rows string) string {
	return `(SELECT max(due_at) ` + rows + ` AND due_at <= now() + interval '2 s') IS NOT NULL`
}

// sighting is what a look has seen for one watcher.
type sighting struct {
	newest   string
	anything bool
}

// lookFor is one statement with no transaction round it. It is not prepared, since a plan that
// was cached while the tables were empty would scan them. work is how long Postgres took to run it.
func (db *DB) lookFor(ctx context.Context, watchers []*watcher, thorough bool) (seen []sighting, work time.Duration, err error) {
	seen = make([]sighting, len(watchers))
	statement, args := `SELECT `, []any{pgx.QueryExecModeExec}
	var targets []any
	for i, w := range watchers {
		columns := `coalesce(` + w.Newest + `::text, ''), `
		targets = append(targets, &seen[i].newest)
		if thorough {
			columns, targets = columns+w.Anything+`, `, append(targets, &seen[i].anything)
		}
		if w.Name != "" {
			columns, args = strings.ReplaceAll(columns, "$1", "$"+strconv.Itoa(len(args))), append(args, w.Name)
		}
		statement += columns
	}
	statement += `(extract(epoch FROM clock_timestamp() - statement_timestamp()) * 1e9)::bigint`

	ctx, cancel := context.WithTimeout(ctx, lookWait)
	defer cancel()
	conn, err := db.acquire(ctx)
	if err != nil {
		return nil, 0, err
	}
	defer db.conns.all.Leave()
	defer conn.Release()
	// Cancelling a statement would destroy its connection, so only time ends it.
	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), lookWait)
	defer cancel()
	var nanoseconds int64
	err = conn.QueryRow(ctx, db.SQL(statement), args...).Scan(append(targets, &nanoseconds)...)
	db.closeIdleAfterSilence(ctx, err)
	return seen, time.Duration(nanoseconds), err
}
