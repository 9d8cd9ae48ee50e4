package store

import (
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// bulk is a statement over any number of rows. One row is sent as plain
// parameters, which is cheaper, and more as one array for each column.
type bulk struct{ one, many string }

// newBulk puts the relation r in place of {rows}. Its columns, "name type, ...",
// are the parameters from $first on.
func newBulk(first int, columns, statement string) bulk {
	var names, scalars, arrays []string
	for i, column := range strings.Split(columns, ",") {
		name, typ, _ := strings.Cut(strings.TrimSpace(column), " ")
		names = append(names, name)
		scalars = append(scalars, fmt.Sprintf("$%d::%s", first+i, typ))
		arrays = append(arrays, scalars[i]+"[]")
	}
	with := func(function string, args []string) string {
		rows := fmt.Sprintf("%s%s) AS r(%s)", function, strings.Join(args, ", "), strings.Join(names, ", "))
		return strings.ReplaceAll(statement, "{rows}", rows)
	}
	return bulk{one: with("(SELECT ", scalars), many: with("unnest(", arrays)}
}

func (s bulk) of(rows int) string {
	if rows == 1 {
		return s.one
	}
	return s.many
}

// column is the parameter for one column of a bulk statement.
func column[R, T any](rows []R, value func(R) T) any {
	if len(rows) == 1 {
		return value(rows[0])
	}
	values := make([]T, len(rows))
	for i, row := range rows {
		values[i] = value(row)
	}
	return values
}

func timeArg(t time.Time) pgtype.Timestamptz { return pgtype.Timestamptz{Time: t, Valid: !t.IsZero()} }

// notNull keeps an empty value from being stored as NULL.
func notNull(b []byte) []byte {
	if b == nil {
		return []byte{}
	}
	return b
}
