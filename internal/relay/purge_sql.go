package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// SetKeep records how long a consumer's sent messages are kept, for every relay on the schema.
// The empty sender stands for all that have no setting, and a keep of 0 removes the setting.
func SetKeep(ctx context.Context, db *pg.DB, sender string, keep time.Duration) error {
	return db.Do(ctx, func(b *pg.Batch) {
		if keep == 0 {
			b.Queue(`DELETE FROM {schema}.relay_keeps WHERE sender = $1::text`, sender)
			return
		}
		b.Queue(`INSERT INTO {schema}.relay_keeps VALUES ($1::text, $2::interval) ON CONFLICT (sender) DO UPDATE SET keep = excluded.keep`, sender, keep)
	})
}

// generalKeep has DefaultKeepSent in $1.
const generalKeep = `coalesce((SELECT keep FROM {schema}.relay_keeps WHERE sender = ''), $1::interval)`

// readKeeps lists the different times for which messages are kept.
func readKeeps(ctx context.Context, db *pg.DB) (keeps []time.Duration, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT keep FROM {schema}.relay_keeps UNION SELECT `+generalKeep, DefaultKeepSent).Query(func(rows pgx.Rows) (err error) {
			keeps, err = pgx.CollectRows(rows, pgx.RowTo[time.Duration])
			return err
		})
	})
	return keeps, err
}

// keptFor is true of a row whose consumer keeps its messages for the time $2.
const keptFor = `CASE WHEN consumer = ANY (ARRAY(SELECT sender FROM {schema}.relay_keeps))
	THEN consumer = ANY (ARRAY(SELECT sender FROM {schema}.relay_keeps WHERE keep = $2::interval))
	ELSE ` + generalKeep + ` = $2::interval END`

// sentTable is one of the two places where sent messages are kept.
type sentTable struct {
	statement string
	// perRow is about how many messages go with one row.
	perRow int
}

func newSentTable(table, age, alongside string, perRow int) sentTable {
	return sentTable{perRow: perRow, statement: `WITH purged AS (DELETE FROM {schema}.` + table + ` WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.` + table + `
			WHERE ` + age + ` >= coalesce($3::timestamptz, '-infinity') AND ` + age + ` < now() - $2::interval AND sent_at < now() - $2::interval AND ` + keptFor + `
			ORDER BY ` + age + ` LIMIT $4::int FOR UPDATE SKIP LOCKED)) RETURNING ` + age + alongside + `)
		SELECT count(*), CASE WHEN count(*) = $4::int THEN max(` + age + `) ELSE now() - $2::interval - interval '1 minute' END FROM purged`}
}

var sentTables = [...]sentTable{
	newSentTable("relay_outbox_sent", "created_at", "", 1),
	// A move of a mark takes the rows that it passed with it.
	newSentTable("relay_marks", "sent_at", `, log, upto, cardinality(positions) AS passed),
		messages AS (DELETE FROM {schema}.relay_log WHERE ctid = ANY (ARRAY(SELECT m.ctid FROM purged p, LATERAL (
			SELECT ctid FROM {schema}.relay_log WHERE log = p.log AND n > p.upto - p.passed AND n <= p.upto OFFSET 0) m))`, marksPerRow/10),
}

// purge deletes about limit of the messages that are kept for keep and have had it, of those
// written since from. deleted is limit if there may be more, and next is how far it has looked.
func (t sentTable) purge(ctx context.Context, db *pg.DB, keep time.Duration, from time.Time, limit int) (deleted int, next time.Time, err error) {
	rows := (limit + t.perRow - 1) / t.perRow
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(t.statement, DefaultKeepSent, keep, pg.TimeArg(from), rows).QueryRow(func(row pgx.Row) error { return row.Scan(&deleted, &next) })
	})
	return min(deleted*t.perRow, limit), next, err
}
