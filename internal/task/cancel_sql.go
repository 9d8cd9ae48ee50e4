package task

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// A cancel is a write on the key's rows in keys, which is what a claim locks. So a
// task either commits before the cancel, or learns of it from its next claim. For a
// task that has not come, each consumer gets a placeholder: a row with the
// outcome early_cancel. Inserting that waits for a claim which has not committed.

// Cancel cancels a key, and the children that its unfinished hops have started,
// except for those to spare. It says what became of the key itself.
func Cancel(ctx context.Context, g pg.Guest, scope, key, reason string, spare func(key string) bool) (journal.Receipt, journal.Standing, error) {
	before, children, err := CancelKeys(ctx, g, scope, []string{key}, reason)
	if err == nil {
		err = CancelAll(ctx, g, scope, children, reason, spare)
	}
	if err != nil {
		return "", journal.Standing{}, err
	}
	receipt := before[key].CancelReceipt()
	return receipt, before[key], g.Send(ctx, func(b *pg.Batch) { journal.WriteReceipt(b, scope, key, "cancel", "", receipt, reason) })
}

// cancelChildren cancels what a task has started and that has not ended.
func cancelChildren(ctx context.Context, g pg.Guest, h journal.Holder, reason string) error {
	var children []string
	err := g.Send(ctx, func(b *pg.Batch) {
		OpenChildren(b, &children, StartsOfTask, h.Identity.Key, h.Lease.ID.Arg())
	})
	if err != nil {
		return err
	}
	return CancelAll(ctx, g, h.Identity.Scope, children, reason, SpareNone)
}

// StartsOfTask selects the children of the task with the key $1 and the id $2.
const StartsOfTask = `key = $1::text AND task = $2::uuid`

// SpareNone cancels every key.
func SpareNone(string) bool { return false }

// CancelAll goes down a generation at a time.
func CancelAll(ctx context.Context, g pg.Guest, scope string, keys []string, reason string, spare func(string) bool) (err error) {
	for err == nil {
		keys = slices.DeleteFunc(keys, spare)
		if len(keys) == 0 {
			return nil
		}
		_, keys, err = CancelKeys(ctx, g, scope, keys, reason)
	}
	return err
}

// OpenChildren reads the keys of the children that have not ended, of the steps that starts selects.
func OpenChildren(b *pg.Batch, into *[]string, starts string, args ...any) {
	pg.Each(b.Queue(`SELECT child FROM {schema}.journal_answers WHERE state = 'open' AND id = ANY (ARRAY(
		SELECT answers[1] FROM {schema}.journal_waits WHERE kind = 'start' AND `+starts+`))`, args...), func(rows pgx.Rows) error {
		var child string
		err := rows.Scan(&child)
		*into = append(*into, child)
		return err
	})
}

// hopsOf has the ids of all the rows in keys of the keys in $2, in the scope $1.
var hopsOf = `ARRAY(SELECT k.id FROM unnest($2::text[]) AS wanted(key), LATERAL (SELECT id FROM {schema}.task_keys k
	WHERE ` + schema.KeyRange("k.id", "wanted.key") + ` AND k.key = wanted.key AND k.scope = $1::text
		AND k.consumer || '' = ANY ((SELECT consumers FROM {schema}.task_roster)::text[]) OFFSET 0) k)`

// CancelKeys cancels some keys. It returns how they stood, and their open children.
func CancelKeys(ctx context.Context, g pg.Guest, scope string, keys []string, reason string) (before map[string]journal.Standing, children []string, err error) {
	var consumers []string
	err = g.Send(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT consumers FROM {schema}.task_roster FOR SHARE`).QueryRow(func(row pgx.Row) error { return row.Scan(&consumers) })
	})
	if err != nil {
		return nil, nil, err
	}
	var wanted []placeholder
	for _, key := range keys {
		for _, consumer := range consumers {
			wanted = append(wanted, placeholder{consumer: consumer, scope: scope, key: key})
		}
	}
	var placed []pg.ID
	before = map[string]journal.Standing{}
	err = g.Send(ctx, func(b *pg.Batch) {
		insertPlaceholders(b, wanted, &placed)
		b.Queue(`SELECT FROM {schema}.task_keys WHERE id = ANY (`+hopsOf+`) ORDER BY id FOR UPDATE`, scope, keys)
		journal.LockStandings(b, scope, keys, before) // A hop may have arrived since that statement began.
	})
	if err != nil {
		return nil, nil, err
	}

	// A key that is cancelled already may have a hop that has come since.
	var reached, stored []string
	var storedIDs []pg.ID
	for _, key := range keys {
		receipt := before[key].CancelReceipt()
		if receipt != journal.ReceiptLate {
			reached = append(reached, key)
		}
		if receipt == journal.ReceiptStored {
			stored, storedIDs = append(stored, key), append(storedIDs, pg.HashID("semel/cancel/v1", scope, key))
		}
	}
	err = g.Send(ctx, func(b *pg.Batch) {
		b.Queue(`DELETE FROM {schema}.task_keys WHERE id = ANY ($1::uuid[]) AND NOT key = ANY (coalesce($2::text[], '{}'))`, pg.IDArgs(placed), reached)
		b.Queue(`WITH cancelled AS (UPDATE {schema}.task_keys SET cancelled = $3::text
				WHERE id = ANY (`+hopsOf+`) AND finished_at IS NULL AND cancelled IS NULL RETURNING id, consumer, outcome)
			INSERT INTO {schema}.journal_wakeups (task, consumer) SELECT id, consumer FROM cancelled WHERE outcome IS NULL`, scope, reached, reason)
		b.Queue(`INSERT INTO {schema}.journal_answers (id, scope, key, kind, name, state, error, settled_at)
			SELECT id, $1::text, key, 'cancel', '', 'given', $4::text, clock_timestamp() FROM unnest($2::text[], $3::uuid[]) AS r(key, id)
			ON CONFLICT (id) DO NOTHING`, scope, stored, pg.IDArgs(storedIDs), reason)
		OpenChildren(b, &children, `key = ANY ($2::text[]) AND scope = $1::text
			AND (SELECT outcome IS NULL FROM {schema}.task_keys WHERE id = task)`, scope, reached)
	})
	return before, children, err
}

// placeholder is a key that is cancelled before its task has come.
type placeholder struct{ consumer, scope, key, reason string }

// insertPlaceholders inserts those whose keys are unknown, in the order in which claims
// lock keys.
func insertPlaceholders(b *pg.Batch, rows []placeholder, inserted *[]pg.ID) {
	var ids []pg.ID
	var consumers, scopes, keys, reasons []string
	for _, p := range rows {
		ids = append(ids, schema.TaskID(p.consumer, semel.Identity{Scope: p.scope, Key: p.key}))
		consumers, scopes, keys, reasons = append(consumers, p.consumer), append(scopes, p.scope), append(keys, p.key), append(reasons, p.reason)
	}
	pg.Each(b.Queue(`INSERT INTO {schema}.task_keys (id, last_seen, consumer, scope, key, hop, root, parent, outcome, cancelled)
		SELECT id, now(), consumer, scope, key, '', '', '', 'early_cancel', nullif(reason, '')
		FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[]) AS r(id, consumer, scope, key, reason) ORDER BY id
		ON CONFLICT (id) DO NOTHING RETURNING id`, pg.IDArgs(ids), consumers, scopes, keys, reasons),
		func(rows pgx.Rows) error {
			var id pg.ID
			err := rows.Scan(&id)
			*inserted = append(*inserted, id)
			return err
		})
}

// revive gives a placeholder to the task that has come for it, so that the task
// can be ended like any other.
func revive(b *pg.Batch, c *Claim) {
	b.Queue(`UPDATE {schema}.task_keys SET outcome = NULL, duplicates = 0, fingerprint = $2::bytea, root = $3::text, parent = $4::text WHERE id = $1::uuid`,
		c.ID.Arg(), c.Fingerprint, c.Identity.Root, c.Identity.Parent)
}

// Enrol puts a worker's consumer on the roster, and says whether it has an OnEnd
// hook. A new one gets the placeholders of the cancels that are stored.
func Enrol(ctx context.Context, db *pg.DB, consumer string, hooked bool) error {
	var listed, wasHooked bool
	err := db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT $1::text = ANY (consumers), $1::text = ANY (hooked) FROM {schema}.task_roster`, consumer).
			QueryRow(func(row pgx.Row) error { return row.Scan(&listed, &wasHooked) })
	})
	if err != nil || listed && wasHooked == hooked {
		return err
	}
	return db.In(ctx, nil, func(g pg.Guest) error {
		var stored []placeholder
		err := g.Send(ctx, func(b *pg.Batch) {
			b.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, pg.Millis(pg.OperatorWait))
			b.Queue(`UPDATE {schema}.task_roster SET consumers = array_remove(consumers, $1::text) || $1::text,
				hooked = array_remove(hooked, $1::text) || CASE WHEN $2::boolean THEN ARRAY[$1::text] END`, consumer, hooked)
			pg.Each(b.Queue(`SELECT scope, key, error FROM {schema}.journal_answers WHERE kind = 'cancel' AND NOT $1::boolean`, listed), func(rows pgx.Rows) error {
				p := placeholder{consumer: consumer}
				err := rows.Scan(&p.scope, &p.key, &p.reason)
				stored = append(stored, p)
				return err
			})
		})
		if err != nil || len(stored) == 0 {
			return err
		}
		return g.Send(ctx, func(b *pg.Batch) { insertPlaceholders(b, stored, new([]pg.ID)) })
	})
}
