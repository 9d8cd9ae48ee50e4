package journal

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// maxRecalled bounds the bytes of the values that one read brings from one table.
const maxRecalled = 16 << 20

// source describes one kind of a task's rows. Its SQL may use the task's key, scope, consumer,
// hop and id, as $1 to $5.
type source[R any] struct {
	// from is what follows FROM, and ends in a WHERE. It calls the table s.
	from string
	// columns is what fields scans, and value the one column that may be large.
	columns, value string
	fields         func(*R) []any
	// version is the transaction that last wrote the row. The default is that of s.
	version string
	// derived lists what comes from other tables, and so can change while s does not.
	derived string
}

// row is one row of a source.
type row[R any] struct {
	ID     pg.ID
	Fields R
	// Value is nil if it is NULL, or was past maxRecalled. Whole tells which.
	Value []byte
	Whole bool

	created       time.Time
	version, mark int64
}

// mirror is a copy of a task's rows of one kind, which a later read brings up to date.
//
// That read asks for the rows that newer transactions have written, and for a checksum of them
// all. If the sum differs, something else has happened, such as a deletion, a late commit or a
// restore, and the copy is given up. So nothing that changes a row has to know of mirrors.
type mirror[R any] struct {
	rows map[pg.ID]row[R]
	// sum is the checksum that Postgres gave, if it was asked.
	sum *int64
}

// taskArgs gives each argument its type, also if a source does not use it.
const taskArgs = `WITH args AS (SELECT $1::text, $2::text, $3::text, $4::text, $5::uuid) `

// updater is a mirror of any kind, with its source.
type updater struct {
	queue       func(*pg.Batch)
	keepIfRight func() bool
}

func (m *mirror[R]) of(s source[R], h Holder) updater {
	return updater{func(b *pg.Batch) { m.update(b, s, h) }, m.keepIfRight}
}

// update queues the read of what is new.
func (m *mirror[R]) update(b *pg.Batch, s source[R], h Holder) {
	version := cmp.Or(s.version, `s.xmin::text::bigint`)
	mark := `hashtextextended(concat_ws(' ', s.id, s.xmin, s.created_at, ` + cmp.Or(s.derived, `''`) + `), 0) >> 16`
	fits := `coalesce(sum(octet_length(` + s.value + `)) OVER sofar, 0) <= $7::bigint`
	args := []any{h.Identity.Key, h.Identity.Scope, h.Consumer, h.Identity.Hop, h.Lease.ID.Arg()}
	isCopy := len(m.rows) > 0
	if !isCopy {
		m.rows = map[pg.ID]row[R]{}
	}
	pg.Each(b.Queue(taskArgs+`SELECT s.id, s.created_at, `+version+`, `+mark+`, `+fits+`, CASE WHEN `+fits+` THEN `+s.value+` END, `+s.columns+`
		FROM `+s.from+` AND `+version+` > $6::bigint WINDOW sofar AS (ORDER BY `+version+` ROWS UNBOUNDED PRECEDING)`,
		append(args, m.wholeUpTo(), maxRecalled)...),
		func(rows pgx.Rows) error {
			var r row[R]
			err := rows.Scan(append([]any{&r.ID, &r.created, &r.version, &r.mark, &r.Whole, &r.Value}, s.fields(&r.Fields)...)...)
			m.rows[r.ID] = r
			return err
		})
	if isCopy {
		b.Queue(taskArgs+`SELECT coalesce(sum(`+mark+`), 0)::bigint FROM `+s.from, args...).
			QueryRow(func(row pgx.Row) error { return row.Scan(&m.sum) })
	}
}

// wholeUpTo is the newest version up to which the copy has every row whole.
func (m *mirror[R]) wholeUpTo() int64 {
	newest, lacking := int64(-1), int64(1<<32)
	for _, r := range m.rows {
		newest = max(newest, r.version)
		if !r.Whole {
			lacking = min(lacking, r.version)
		}
	}
	return min(newest, lacking-1)
}

// keepIfRight reports whether an update has made the copy equal to what Postgres has, and otherwise empties it.
func (m *mirror[R]) keepIfRight() bool {
	var sum int64
	for _, r := range m.rows {
		sum += r.mark
	}
	isRight := m.sum == nil || *m.sum == sum
	if m.sum = nil; !isRight {
		m.rows = nil
	}
	return isRight
}

// inOrder returns the rows, oldest first.
func (m *mirror[R]) inOrder() []row[R] {
	return slices.SortedFunc(maps.Values(m.rows), func(a, b row[R]) int { return a.created.Compare(b.created) })
}

// size estimates the bytes that the copy takes. more adds those of a row's large fields, and may be nil.
func (m *mirror[R]) size(more func(R) int) (bytes int) {
	const perRow = 512
	for _, r := range m.rows {
		if bytes += perRow + len(r.Value); more != nil {
			bytes += more(r.Fields)
		}
	}
	return bytes
}
