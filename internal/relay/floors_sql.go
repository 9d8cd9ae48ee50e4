package relay

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// LineFloors spares the search for the first message of an ordering key those that have been sent.
//
// A message gets its seq before it commits, so one may yet appear below another that has
// been sent. A floor is therefore raised only once all transactions have ended that were
// then writing to the outbox.
type LineFloors struct {
	pg.Floors
	// raise waits for writers.
	raise   *pg.Raise
	writers []string
}

// lineFloor is the floor of the row o's line. A message that is sent again has its old seq, so
// there is none while the outbox has such a message.
func lineFloor(o, server, floors string) string {
	return `CASE WHEN (SELECT EXISTS (SELECT FROM {schema}.relay_outbox WHERE republished)) THEN 0
		ELSE ` + pg.Floor(o+`.scope || E'\n' || `+o+`.ordering_key`, server, floors) + ` END`
}

// Sent notes a message that has left the outbox. Any goroutine may call it.
func (f *LineFloors) Sent(o *message.Outgoing) {
	if o.OrderingKey != "" {
		f.Pass(o.Identity.Scope+"\n"+o.OrderingKey, o.Seq)
	}
}

// Raise raises the floors that it can. It is for one goroutine.
func (f *LineFloors) Raise(ctx context.Context, db *pg.DB) error {
	fresh := f.Busy()
	if fresh == nil {
		return nil
	}
	var writers []string
	err := db.Read(ctx, func(rows pgx.Rows) error { return rows.Scan(&writers) },
		`SELECT ARRAY(SELECT CASE WHEN pid IS NULL THEN $1::text ELSE virtualtransaction END FROM pg_locks
			WHERE relation = '{schema}.relay_outbox'::regclass AND mode = 'RowExclusiveLock')`, prepared)
	stillWrites := func(writer string) bool { return writer == prepared || slices.Contains(f.writers, writer) }
	if err != nil || slices.ContainsFunc(writers, stillWrites) {
		return err
	}
	settled := f.raise
	f.raise, f.writers = fresh, writers
	if settled == nil {
		return nil
	}
	return db.Do(ctx, func(b *pg.Batch) {
		settled.Queue(b, `SELECT min(seq) FROM {schema}.relay_outbox
			WHERE scope = split_part(r.line, E'\n', 1) AND ordering_key = split_part(r.line, E'\n', 2) AND seq >= r.floor`)
	})
}

// prepared stands for any prepared transaction, which has lost the name that it had.
const prepared = "prepared"
