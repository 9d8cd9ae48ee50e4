package task

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// A cancel is a write on the key's rows in task_keys, which is what a claim locks. So a
// task either commits before the cancel, or learns of it from its next claim. A task that
// is expected gets a placeholder: a row with the outcome early_cancel. Inserting that waits
// for a claim which has not committed. For those that nobody could expect, the cancel is
// also stored once in journal_answers; see heedStoredCancels.

// Target is a key to cancel. Only a child's has a Subject, which tells the consumers that
// can have it. Any other key may be on its way to any of them.
type Target struct{ Key, Subject string }

// Cancel cancels a key, and the children that its unfinished hops have started,
// except for those to spare. It says what became of the key itself.
func Cancel(ctx context.Context, g pg.Guest, scope, key, reason string, spare func(key string) bool) (journal.Receipt, journal.Standing, error) {
	before, children, err := CancelKeys(ctx, g, scope, []Target{{Key: key}}, reason)
	if err == nil {
		err = CancelAll(ctx, g, scope, children, reason, spare)
	}
	if err != nil {
		return "", journal.Standing{}, err
	}
	receipt := before[key].CancelReceipt()
	return receipt, before[key], g.Send(ctx, func(b *pg.Batch) { journal.WriteReceipt(ctx, b, scope, key, "cancel", "", receipt, reason) })
}

// cancelChildren cancels what a task has started and that has not ended.
func cancelChildren(ctx context.Context, g pg.Guest, h journal.Holder, reason string) error {
	var children []Target
	err := g.Send(ctx, func(b *pg.Batch) {
		ReadChildren(b, &children, StartsOfTask, h.Identity.Key, h.Lease.ID.Arg())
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
func CancelAll(ctx context.Context, g pg.Guest, scope string, targets []Target, reason string, spare func(string) bool) (err error) {
	for err == nil {
		targets = slices.DeleteFunc(targets, func(t Target) bool { return spare(t.Key) })
		if len(targets) == 0 {
			return nil
		}
		_, targets, err = CancelKeys(ctx, g, scope, targets, reason)
	}
	return err
}

// ReadChildren reads the children of the steps that starts selects, except those that have ended and
// been purged. One that has answered may still be redriven, or be at work in another consumer or hop.
func ReadChildren(b *pg.Batch, into *[]Target, starts string, args ...any) {
	pg.Each(b.Queue(`SELECT child, coalesce(subject, '') FROM {schema}.journal_answers a WHERE id = ANY (ARRAY(
			SELECT answers[1] FROM {schema}.journal_waits WHERE kind = 'start' AND `+starts+`))
		AND (state IN ('open', 'dead') OR EXISTS (SELECT FROM {schema}.task_keys k WHERE `+journal.IsHopOf("a.scope", "a.child")+` OFFSET 0))`, args...),
		func(rows pgx.Rows) error {
			var child Target
			err := rows.Scan(&child.Key, &child.Subject)
			*into = append(*into, child)
			return err
		})
}

var storeCancels = pg.NewBulk(`INSERT INTO {schema}.journal_answers (id, scope, key, kind, name, state, subject, error, settled_at)
	SELECT id, $1::text, key, 'cancel', '', 'given', nullif(subject, ''), $2::text, clock_timestamp() FROM {rows}
	ON CONFLICT (id) DO UPDATE SET error = excluded.error, created_at = excluded.created_at, settled_at = excluded.settled_at`,
	pg.UUID("id", func(c storedCancel) pg.ID { return c.id }),
	pg.Text("key", func(c storedCancel) string { return c.Key }),
	pg.Text("subject", func(c storedCancel) string { return c.Subject }))

type storedCancel struct {
	Target
	id pg.ID
}

// CancelKeys cancels some keys. It returns how they stood, and the children of their unfinished hops.
func CancelKeys(ctx context.Context, g pg.Guest, scope string, targets []Target, reason string) (before map[string]journal.Standing, children []Target, err error) {
	before, placed, err := lockHops(ctx, g, scope, targets)
	if err != nil {
		return nil, nil, err
	}
	// A key that is cancelled already may have a hop that has come since.
	var reached []string
	var stored []storedCancel
	for _, t := range targets {
		receipt := before[t.Key].CancelReceipt()
		if receipt != journal.ReceiptLate {
			reached = append(reached, t.Key)
		}
		if receipt == journal.ReceiptStored || receipt == journal.ReceiptDelivered {
			stored = append(stored, storedCancel{t, journal.CancelID(scope, t.Key)})
		}
	}
	err = g.Send(ctx, func(b *pg.Batch) {
		b.Queue(`DELETE FROM {schema}.task_keys WHERE id = ANY ($1::uuid[]) AND key NOT IN (SELECT unnest($2::text[]))`, pg.IDArgs(placed), reached)
		b.Queue(`WITH cancelled AS (UPDATE {schema}.task_keys SET cancelled = $3::text
				WHERE id = ANY (`+journal.HopsOf+`) AND finished_at IS NULL AND cancelled IS NULL RETURNING id, consumer, outcome)
			INSERT INTO {schema}.journal_wakeups (task, consumer) SELECT id, consumer FROM cancelled WHERE outcome IS NULL`, scope, reached, reason)
		if len(stored) > 0 {
			storeCancels.Queue(b, stored, scope, reason)
		}
		ReadChildren(b, &children, `key = ANY ($2::text[]) AND scope = $1::text
			AND (SELECT outcome IS NULL FROM {schema}.task_keys WHERE id = task)`, scope, reached)
	})
	return before, children, err
}

// lockHops locks a row for every task that the keys have or are expected to have, and lists
// the placeholders that this took. A claim that it has waited for may have handed its key on,
// so it goes round until nothing more is expected.
func lockHops(ctx context.Context, g pg.Guest, scope string, targets []Target) (standings map[string]journal.Standing, placed []pg.ID, err error) {
	var roster *journal.Roster
	err = g.Send(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT FROM {schema}.task_roster FOR SHARE`)
		roster = journal.ReadRoster(b)
	})
	var wanted []placeholder
	for _, t := range targets {
		for _, consumer := range roster.Takers(t.Subject) {
			wanted = append(wanted, placeholder{Hop: journal.Hop{Consumer: consumer}, scope: scope, key: t.Key})
		}
	}
	keys := pg.ColumnOf(targets, func(t Target) string { return t.Key })
	for err == nil && (standings == nil || len(wanted) > 0) {
		var rows map[string]*journal.KeyRows
		err = g.Send(ctx, func(b *pg.Batch) {
			insertPlaceholders(b, wanted, &placed)
			journal.LockKeys(b, scope, keys)
			rows = journal.ReadKeys(b, scope, keys, true) // A hop may have arrived since that statement began.
		})
		standings, wanted = map[string]journal.Standing{}, nil
		for key, of := range rows {
			standings[key] = of.Standing(roster)
			for _, hop := range standings[key].Expected {
				wanted = append(wanted, placeholder{Hop: hop, scope: scope, key: key})
			}
		}
	}
	return standings, placed, err
}

// placeholder is a task that is cancelled before it has come.
type placeholder struct {
	journal.Hop
	scope, key, reason string
}

func (p placeholder) id() pg.ID {
	return schema.TaskID(p.Consumer, semel.Identity{Scope: p.scope, Key: p.key, Hop: p.Hop.Hop})
}

// A placeholder's retention starts when its task is due, if the outbox delays that.
var placeholders = pg.NewBulk(`INSERT INTO {schema}.task_keys (id, last_seen, consumer, scope, key, hop, root, parent, outcome, cancelled)
	SELECT id, greatest(now(), (SELECT max(not_before) FROM {schema}.relay_outbox WHERE key = r.key AND scope = r.scope)),
		consumer, scope, key, hop, '', '', 'early_cancel', nullif(reason, '') FROM {rows} ORDER BY id
	ON CONFLICT (id) DO NOTHING RETURNING id`,
	pg.UUID("id", placeholder.id),
	pg.Text("consumer", func(p placeholder) string { return p.Consumer }),
	pg.Text("scope", func(p placeholder) string { return p.scope }),
	pg.Text("key", func(p placeholder) string { return p.key }),
	pg.Text("hop", func(p placeholder) string { return p.Hop.Hop }),
	pg.Text("reason", func(p placeholder) string { return p.reason }))

// insertPlaceholders inserts those that have no row, in the order in which claims lock keys.
func insertPlaceholders(b *pg.Batch, rows []placeholder, inserted *[]pg.ID) {
	if len(rows) == 0 {
		return
	}
	pg.ReturnedIDs(placeholders.Queue(b, rows), func(ids map[pg.ID]bool) { *inserted = slices.AppendSeq(*inserted, maps.Keys(ids)) })
}

// mayHaveStoredCancel reports whether a cancel may have had no way to expect the task: its hop may
// come from outside the roster, and a child's or a handoff's handler may be newer than the cancel.
func (t *task) mayHaveStoredCancel() bool {
	return !t.Request && t.lease == nil && (t.Identity.Hop != "" || t.awaited())
}

// heedStoredCancels follows the claims of such tasks, and marks those whose keys are cancelled.
//
// A hop that no task has announced first takes the id that its consumer has for the key at the
// first hop, and gives it back. Postgres keeps others from inserting it until the transaction
// ends. Every cancel inserts it too, so one of the two waits for the other.
func heedStoredCancels(b *pg.Batch, consumer string, claims []*Claim) {
	ids := pg.IDArgs(pg.ColumnOf(claims, func(c *Claim) pg.ID { return c.ID }))
	b.WithPins(func() {
		if slices.ContainsFunc(claims, func(c *Claim) bool { return c.Identity.Hop != "" }) {
			firsts := pg.IDArgs(pg.ColumnOf(claims, func(c *Claim) pg.ID {
				return schema.TaskID(consumer, semel.Identity{Scope: c.Identity.Scope, Key: c.Identity.Key})
			}))
			b.Queue(`INSERT INTO {schema}.task_keys (id, last_seen, consumer, scope, key, hop, root, parent, outcome)
				SELECT r.first, now(), own.consumer, own.scope, own.key, '', '', '', 'early_cancel'
				FROM unnest($1::uuid[], $2::uuid[]) AS r(id, first), LATERAL (SELECT * FROM {schema}.task_keys WHERE id = r.id OFFSET 0) own
				WHERE own.outcome IS NULL AND NOT EXISTS (SELECT FROM {schema}.task_keys k
					WHERE `+journal.IsHopOf("own.scope", "own.key")+` AND own.hop = ANY (k.handed_to) OFFSET 0)
				ORDER BY r.first ON CONFLICT (id) DO NOTHING`, ids, firsts)
			b.Queue(`DELETE FROM {schema}.task_keys WHERE id = ANY ($1::uuid[]) AND outcome = 'early_cancel' AND cancelled IS NULL`, firsts)
		}
		cancels := pg.IDArgs(pg.ColumnOf(claims, func(c *Claim) pg.ID { return journal.CancelID(c.Identity.Scope, c.Identity.Key) }))
		pg.Each(b.Queue(`UPDATE {schema}.task_keys own SET cancelled = r.reason
			FROM (SELECT id, n, `+journal.StoredCancel("r.cancel")+` AS reason FROM unnest($1::uuid[], $2::uuid[]) WITH ORDINALITY AS r(id, cancel, n) OFFSET 0) r
			WHERE own.id = r.id AND own.id = ANY ($1::uuid[]) AND r.reason IS NOT NULL AND own.outcome IS NULL AND own.cancelled IS NULL
			RETURNING r.n - 1, r.reason`, ids, cancels), func(rows pgx.Rows) error {
			var i int
			var reason string
			err := rows.Scan(&i, &reason)
			claims[i].Cancelled = reason
			return err
		})
	})
}

// revive gives a placeholder to the task that has come for it, so that the task
// can be ended like any other.
func revive(b *pg.Batch, c *Claim) {
	b.Queue(`UPDATE {schema}.task_keys SET outcome = NULL, duplicates = 0, fingerprint = $2::bytea, root = $3::text, parent = $4::text,
		subject = $5::text WHERE id = $1::uuid`, c.ID.Arg(), c.Fingerprint, c.Identity.Root, c.Identity.Parent, text.Safe(c.Subject))
}
