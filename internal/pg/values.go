package pg

import (
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// TimeArgs is [TimeArg] for an array.
func TimeArgs(times []time.Time) []pgtype.Timestamptz { return ColumnOf(times, TimeArg) }

// NullTime is a target that scans NULL as the zero time.
func NullTime(into *time.Time) pgtype.TimestamptzScanner { return nullTime{into} }

type nullTime struct{ into *time.Time }

func (n nullTime) ScanTimestamptz(v pgtype.Timestamptz) error {
	*n.into = v.Time
	return nil
}

// Collect reads rows whose columns are in the order of R's fields.
func Collect[R any](ctx context.Context, db *DB, sql string, args ...any) ([]R, error) {
	all := []R{}
	err := db.Read(ctx, func(rows pgx.Rows) error {
		row, err := pgx.RowToStructByPos[R](rows)
		all = append(all, row)
		return err
	}, sql, args...)
	if err != nil {
		return nil, err
	}
	return all, nil
}

// Affected notes whether a statement changed any row.
func Affected(changed *bool) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		*changed = tag.RowsAffected() > 0
		return nil
	}
}

// Most raises n to the number of rows that a statement changed.
func Most(n *int) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		*n = max(*n, int(tag.RowsAffected()))
		return nil
	}
}

// ColumnOf is one value of each row, for a parameter that is an array.
func ColumnOf[R, T any](rows []R, value func(R) T) []T {
	values := make([]T, len(rows))
	for i, row := range rows {
		values[i] = value(row)
	}
	return values
}

// TimeArg is t as a parameter. The zero time is NULL.
func TimeArg(t time.Time) pgtype.Timestamptz { return pgtype.Timestamptz{Time: t, Valid: !t.IsZero()} }

// NotNull keeps an empty value from being stored as NULL.
func NotNull(b []byte) []byte {
	if b == nil {
		return []byte{}
	}
	return b
}

// Millis writes a timeout as Postgres reads it, where 0 would mean none.
func Millis(d time.Duration) string {
	return strconv.FormatInt(min(max(d.Milliseconds(), 1), 1<<31-1), 10)
}

// Each calls scan for every row of a queued query.
func Each(q *pgx.QueuedQuery, scan func(pgx.Rows) error) {
	q.Query(func(rows pgx.Rows) error {
		for rows.Next() {
			if err := scan(rows); err != nil {
				return err
			}
		}
		return rows.Err()
	})
}

// ReturnedIDs gives read the ids that a queued query returns, one in each row.
func ReturnedIDs(q *pgx.QueuedQuery, read func(map[ID]bool)) {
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
