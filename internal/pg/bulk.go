package pg

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Bulk is a statement over any number of rows. One row is sent as plain
// parameters, which is cheaper, and more as one array for each column.
type Bulk[R any] struct {
	statement, one, many string
	columns              []Column[R]
}

var parameter = regexp.MustCompile(`\$(\d+)`)

// NewBulk puts a relation r with the given columns in place of {rows}. The statement
// may have parameters of its own, from $1 on, and the columns get the numbers after those.
func NewBulk[R any](statement string, columns ...Column[R]) *Bulk[R] {
	own := 0
	for _, match := range parameter.FindAllStringSubmatch(statement, -1) {
		n, _ := strconv.Atoi(match[1]) // It is all digits.
		own = max(own, n)
	}
	var names, scalars, arrays []string
	for i, c := range columns {
		scalar := fmt.Sprintf("$%d::%s", own+1+i, c.sqlType)
		names, scalars, arrays = append(names, c.name), append(scalars, scalar), append(arrays, scalar+"[]")
	}
	with := func(function string, args []string) string {
		rows := fmt.Sprintf("%s%s) AS r(%s)", function, strings.Join(args, ", "), strings.Join(names, ", "))
		return strings.ReplaceAll(statement, "{rows}", rows)
	}
	return &Bulk[R]{statement: statement, one: with("(SELECT ", scalars), many: with("unnest(", arrays), columns: columns}
}

// After returns the statement with a WITH clause before it, whose parameters follow its own.
func (s *Bulk[R]) After(with string) *Bulk[R] { return NewBulk(with+" "+s.statement, s.columns...) }

// Queue adds the statement to a batch. own is the statement's own parameters.
func (s *Bulk[R]) Queue(b *Batch, rows []R, own ...any) *pgx.QueuedQuery {
	args := append(make([]any, 0, len(own)+len(s.columns)), own...)
	for _, c := range s.columns {
		args = append(args, c.arg(rows))
	}
	if len(rows) == 1 {
		return b.Queue(s.one, args...)
	}
	return b.Queue(s.many, args...)
}

// Column is a column of a [Bulk]'s relation, and where its values come from.
type Column[R any] struct {
	name, sqlType string
	arg           func(rows []R) any
}

func column[R, T any](name, sqlType string, value func(R) T) Column[R] {
	return Column[R]{name, sqlType, func(rows []R) any {
		if len(rows) == 1 {
			return value(rows[0])
		}
		return ColumnOf(rows, value)
	}}
}

// Text is a column of type text.
func Text[R any, T ~string](name string, value func(R) T) Column[R] {
	return column(name, "text", func(row R) string { return string(value(row)) })
}

// Bytes is a column of type bytea, in which nil is NULL.
func Bytes[R any](name string, value func(R) []byte) Column[R] { return column(name, "bytea", value) }

// Bool is a column of type boolean.
func Bool[R any](name string, value func(R) bool) Column[R] { return column(name, "boolean", value) }

// Int is a column of type integer.
func Int[R any](name string, value func(R) int) Column[R] { return column(name, "int", value) }

// Bigint is a column of type bigint.
func Bigint[R any, T int64 | uint64](name string, value func(R) T) Column[R] {
	return column(name, "bigint", func(row R) int64 { return int64(value(row)) })
}

// UUID is a column of type uuid, in which the zero ID is NULL.
func UUID[R any](name string, value func(R) ID) Column[R] {
	return column(name, "uuid", func(row R) pgtype.UUID { return value(row).Arg() })
}

// Time is a column of type timestamptz, in which the zero time is NULL.
func Time[R any](name string, value func(R) time.Time) Column[R] {
	return column(name, "timestamptz", func(row R) pgtype.Timestamptz { return TimeArg(value(row)) })
}
