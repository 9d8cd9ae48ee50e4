package pg

import (
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// Cursor is where the polls of a table start in its index of due times. Before that
// point lie the rows that are gone, which no vacuum removes while an old transaction
// is open, and those that are not the poller's. Without it each poll would read them all.
//
// A row whose transaction is slow to commit can fall due behind the cursor. So a poll
// also looks from the very start, as often as that is cheap, and at least once a lease.
type Cursor struct {
	from     time.Time
	rewindAt time.Time
}

// restPerEntry is how long a cursor stays put for each entry that rewinding it has read.
const restPerEntry = time.Millisecond

// From is a time before which nothing is known to be due. It is zero at first.
func (c *Cursor) From() time.Time { return c.from }

// DueSince is true of the rows that have fallen due since the time in a parameter, which may be NULL.
func DueSince(parameter string) string {
	return `due_at BETWEEN coalesce(` + parameter + `::timestamptz, '-infinity') AND now()`
}

// CursorLimit is the furthest that a cursor goes, which leaves time for transactions to commit.
const CursorLimit = `now() - interval '2 s'`

// EntriesRead counts the entries of an index that the transaction has read.
func EntriesRead(index string) string {
	return `coalesce(pg_stat_get_xact_tuples_returned(to_regclass('{schema}.` + index + `')), 0)`
}

// CursorColumns finds a cursor's next place, and counts the entries of the index that
// were read for it. rows is a FROM and a WHERE, and parameter takes CursorMove.Arg.
func CursorColumns(index, rows, parameter string) string {
	entriesRead := EntriesRead(index)
	return entriesRead + `, least(` + CursorLimit + `, (SELECT due_at ` + rows + ` AND ` + DueSince(parameter) + ` ORDER BY due_at LIMIT 1)), ` + entriesRead
}

// CursorMove is one use of CursorColumns.
type CursorMove struct {
	*Cursor
	rewinds               bool
	to                    time.Time
	readBefore, readAfter int64
}

// Move begins one.
func (c *Cursor) Move() *CursorMove {
	return &CursorMove{Cursor: c, rewinds: time.Now().After(c.rewindAt)}
}

// Arg is where the search starts.
func (m *CursorMove) Arg() pgtype.Timestamptz {
	if m.rewinds {
		return pgtype.Timestamptz{}
	}
	return TimeArg(m.from)
}

// Targets scans the three columns.
func (m *CursorMove) Targets() []any { return []any{&m.readBefore, &m.to, &m.readAfter} }

// End moves the cursor, and reports whether something is due behind its old place.
func (m *CursorMove) End(lease time.Duration) (wentBack bool) {
	if m.rewinds {
		m.rewindAt = time.Now().Add(min(time.Duration(m.readAfter-m.readBefore)*restPerEntry, lease))
	}
	wentBack, m.from = m.to.Before(m.from), m.to
	return wentBack
}
