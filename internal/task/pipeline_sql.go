package task

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// readKnown reads which keys have rows, and the watermark. It locks nothing, so it is only a forecast.
func readKnown(ctx context.Context, db *pg.DB, consumer string, ids []pg.ID) (known map[pg.ID]bool, watermark time.Time, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.ReturnedIDs(b.Queue(`SELECT id FROM {schema}.task_keys WHERE id = ANY ($1::uuid[])`, pg.IDArgs(ids)), func(ids map[pg.ID]bool) { known = ids })
		pg.Each(b.Queue(`SELECT watermark FROM {schema}.task_consumers WHERE name = $1::text`, consumer),
			func(rows pgx.Rows) error { return rows.Scan(pg.NullTime(&watermark)) })
	})
	return known, watermark, err
}

// insertFinished is a claim and a finish in one, which fails unless the key is fresh. The claim's lock
// timeout stays in force, since all that is behind the task would wait with it. The transaction is never idle.
var insertFinished = `
	INSERT INTO {schema}.task_keys (id, last_seen, duplicates, consumer, scope, key, hop, root, parent, subject, fingerprint, outcome, attempts, result, finished_at)
	SELECT $1::uuid, greatest(now(), $2::timestamptz), $3::int, $4::text, $5::text, $6::text, $7::text, $8::text, $9::text, $10::text, $11::bytea, $12::text, $13::int, $14::bytea, now()
	WHERE set_config('lock_timeout', $15::text, true) <> '' AND ` + pg.Mark(pg.MarkShared)

// stillYoung makes the transaction durable, whatever the handler has set. A worker may have frozen since
// it read the key, so it fails for a message that has become old, or too old, by then.
const stillYoung = `SELECT CASE WHEN clock_timestamp() < $1::timestamptz + $2::interval
		AND NOT EXISTS (SELECT FROM {schema}.task_consumers WHERE name = $3::text AND watermark >= $1::timestamptz)
	THEN ` + pg.Durable + ` <> '' ELSE {schema}.fail('` + codeAged + `') END`

const codeAged = "SM008"

// pipedOpening begins the transaction of a task that has run, and stores its key.
func (e *Engine) pipedOpening(t *task) *pg.Batch {
	key, id := &t.key, t.Identity
	ending, _ := t.ending()
	b := beginTask(e.DB, e.settings())
	e.DB.Records.Add(1)
	b.Queue(insertFinished, key.ID.Arg(), pg.TimeArg(key.StoredAt), int32(key.Copies-1), e.Name, id.Scope, id.Key, id.Hop, id.Root, id.Parent,
		text.Safe(key.Subject), key.Fingerprint, string(ending), int32(t.attempt()), t.run.result, pg.Millis(claimWait))
	return b
}

// pipedClosing is what is left of closing for such a task.
func (e *Engine) pipedClosing(t *task) *pg.Batch {
	b := e.DB.NewBatch()
	b.Queue(stillYoung, pg.TimeArg(t.unrunAt()), e.Retention/2, e.Name)
	if hops := t.run.handoffs(); len(hops) > 0 {
		b.WithPins(func() { handedOn(b, t.id, hops) })
	}
	message.Enqueue(b, t.run.outgoing)
	return b
}
