package store

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
)

// A cancel is a write on the key's rows in keys, which is what a claim locks. So a
// task either commits before the cancel, or learns of it from its next claim. For a
// task that has not come, each consumer gets a placeholder: a key that is
// abandoned and not finished. Inserting that waits for a claim which has not
// committed, and to a release without cancels it is a key that was given up.

// Cancel cancels a key, and the children that its unfinished hops have started,
// except for those to spare. It says what became of the key itself.
func (g Guest) Cancel(ctx context.Context, scope, key, reason string, spare func(key string) bool) (Receipt, Standing, error) {
	before, children, err := g.cancel(ctx, scope, []string{key}, reason)
	if err == nil {
		err = g.cancelAll(ctx, scope, children, reason, spare)
	}
	if err != nil {
		return "", Standing{}, err
	}
	receipt := before[key].cancelReceipt()
	return receipt, before[key], g.send(ctx, func(b *Batch) { b.receipt(scope, key, "cancel", "", receipt, reason) })
}

func (s Standing) cancelReceipt() Receipt {
	switch {
	case s.Cancelled:
		return ReceiptDuplicate
	case s.Unfinished:
		return ReceiptDelivered
	case s.Arrived:
		return ReceiptLate
	}
	return ReceiptStored
}

// CancelChildren cancels what a task has started and that has not ended.
func (g Guest) CancelChildren(ctx context.Context, h Holder, reason string) error {
	var children []string
	err := g.send(ctx, func(b *Batch) {
		b.openChildren(&children, startsOfTask, h.Identity.Key, h.Lease.ID.arg())
	})
	if err != nil {
		return err
	}
	return g.cancelAll(ctx, h.Identity.Scope, children, reason, spareNone)
}

const startsOfTask = `key = $1::text AND task = $2::uuid`

func spareNone(string) bool { return false }

// cancelAll goes down a generation at a time.
func (g Guest) cancelAll(ctx context.Context, scope string, keys []string, reason string, spare func(string) bool) (err error) {
	for err == nil {
		keys = slices.DeleteFunc(keys, spare)
		if len(keys) == 0 {
			return nil
		}
		_, keys, err = g.cancel(ctx, scope, keys, reason)
	}
	return err
}

func (b *Batch) openChildren(into *[]string, starts string, args ...any) {
	each(b.queue(`SELECT child FROM {schema}.answers WHERE state = 'open' AND id = ANY (ARRAY(
		SELECT answers[1] FROM {schema}.waits WHERE kind = 'start' AND `+starts+`))`, args...), func(rows pgx.Rows) error {
		var child string
		err := rows.Scan(&child)
		*into = append(*into, child)
		return err
	})
}

// hopsOf has the ids of all the rows in keys of the keys in $2, in the scope $1.
var hopsOf = `ARRAY(SELECT k.id FROM unnest($2::text[]) AS wanted(key), LATERAL (SELECT id FROM {schema}.keys k
	WHERE ` + keyRange("k.id", "wanted.key") + ` AND k.key = wanted.key AND k.scope = $1::text
		AND k.consumer || '' = ANY ((SELECT consumers FROM {schema}.roster)::text[]) OFFSET 0) k)`

// cancel cancels some keys. It returns how they stood, and their open children.
func (g Guest) cancel(ctx context.Context, scope string, keys []string, reason string) (before map[string]Standing, children []string, err error) {
	var consumers []string
	err = g.send(ctx, func(b *Batch) {
		b.queue(`SELECT consumers FROM {schema}.roster FOR SHARE`).QueryRow(func(row pgx.Row) error { return row.Scan(&consumers) })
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
	var placed []ID
	before = map[string]Standing{}
	err = g.send(ctx, func(b *Batch) {
		b.placeholders(wanted, &placed)
		b.queue(`SELECT FROM {schema}.keys WHERE id = ANY (`+hopsOf+`) ORDER BY id FOR UPDATE`, scope, keys)
		b.standings(lockedStandings, scope, keys, before) // A hop may have arrived since that statement began.
	})
	if err != nil {
		return nil, nil, err
	}

	// A key that is cancelled already may have a hop that has come since.
	var reached, stored []string
	var storedIDs []ID
	for _, key := range keys {
		receipt := before[key].cancelReceipt()
		if receipt != ReceiptLate {
			reached = append(reached, key)
		}
		if receipt == ReceiptStored {
			stored, storedIDs = append(stored, key), append(storedIDs, hashID("semel/cancel/v1", scope, key))
		}
	}
	err = g.send(ctx, func(b *Batch) {
		b.queue(`DELETE FROM {schema}.keys WHERE id = ANY ($1::uuid[]) AND NOT key = ANY (coalesce($2::text[], '{}'))`, idArgs(placed), reached)
		b.queue(`WITH cancelled AS (UPDATE {schema}.keys SET cancelled = $3::text
				WHERE id = ANY (`+hopsOf+`) AND finished_at IS NULL AND cancelled IS NULL RETURNING id, consumer, outcome)
			INSERT INTO {schema}.wakeups (task, consumer) SELECT id, consumer FROM cancelled WHERE outcome IS NULL`, scope, reached, reason)
		b.queue(`INSERT INTO {schema}.answers (id, scope, key, kind, name, state, error, settled_at)
			SELECT id, $1::text, key, 'cancel', '', 'given', $4::text, clock_timestamp() FROM unnest($2::text[], $3::uuid[]) AS r(key, id)
			ON CONFLICT (id) DO NOTHING`, scope, stored, idArgs(storedIDs), reason)
		b.openChildren(&children, `key = ANY ($2::text[]) AND scope = $1::text
			AND (SELECT outcome IS NULL FROM {schema}.keys WHERE id = task)`, scope, reached)
	})
	return before, children, err
}

// placeholder is a key that is cancelled before its task has come.
type placeholder struct{ consumer, scope, key, reason string }

// placeholders inserts those whose keys are unknown, in the order in which claims
// lock keys.
func (b *Batch) placeholders(rows []placeholder, inserted *[]ID) {
	var ids []ID
	var consumers, scopes, keys, reasons []string
	for _, p := range rows {
		ids = append(ids, TaskID(p.consumer, semel.Identity{Scope: p.scope, Key: p.key}))
		consumers, scopes, keys, reasons = append(consumers, p.consumer), append(scopes, p.scope), append(keys, p.key), append(reasons, p.reason)
	}
	each(b.queue(`INSERT INTO {schema}.keys (id, last_seen, consumer, scope, key, hop, root, parent, outcome, cancelled)
		SELECT id, now(), consumer, scope, key, '', '', '', 'abandoned', nullif(reason, '')
		FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[]) AS r(id, consumer, scope, key, reason) ORDER BY id
		ON CONFLICT (id) DO NOTHING RETURNING id`, idArgs(ids), consumers, scopes, keys, reasons),
		func(rows pgx.Rows) error {
			var id ID
			err := rows.Scan(&id)
			*inserted = append(*inserted, id)
			return err
		})
}

// Revive gives a placeholder to the task that has come for it, so that the task
// can be ended like any other.
func (b *Batch) Revive(c *Claim) {
	b.queue(`UPDATE {schema}.keys SET outcome = NULL, duplicates = 0, fingerprint = $2::bytea, root = $3::text, parent = $4::text WHERE id = $1::uuid`,
		c.ID.arg(), c.Fingerprint, c.Identity.Root, c.Identity.Parent)
}

// Enrol puts a worker's consumer on the roster, and says whether it has an OnEnd
// hook. A new one gets the placeholders of the cancels that are stored.
func (s *Store) Enrol(ctx context.Context, consumer string, hooked bool) error {
	var listed, wasHooked bool
	err := s.do(ctx, func(b *Batch) {
		b.queue(`SELECT $1::text = ANY (consumers), $1::text = ANY (hooked) FROM {schema}.roster`, consumer).
			QueryRow(func(row pgx.Row) error { return row.Scan(&listed, &wasHooked) })
	})
	if err != nil || listed && wasHooked == hooked {
		return err
	}
	return s.In(ctx, nil, func(g Guest) error {
		var stored []placeholder
		err := g.send(ctx, func(b *Batch) {
			b.queue(`SELECT set_config('lock_timeout', $1::text, true)`, millis(operatorWait))
			b.queue(`UPDATE {schema}.roster SET consumers = array_remove(consumers, $1::text) || $1::text,
				hooked = array_remove(hooked, $1::text) || CASE WHEN $2::boolean THEN ARRAY[$1::text] END`, consumer, hooked)
			each(b.queue(`SELECT scope, key, error FROM {schema}.answers WHERE kind = 'cancel' AND NOT $1::boolean`, listed), func(rows pgx.Rows) error {
				p := placeholder{consumer: consumer}
				err := rows.Scan(&p.scope, &p.key, &p.reason)
				stored = append(stored, p)
				return err
			})
		})
		if err != nil || len(stored) == 0 {
			return err
		}
		return g.send(ctx, func(b *Batch) { b.placeholders(stored, new([]ID)) })
	})
}
