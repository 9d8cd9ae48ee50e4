package tasks

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
)

// rowsOfKey has the rows in task_keys of the key that the expression gives, in the scope $1.
func rowsOfKey(key string) string {
	return `(SELECT * FROM {schema}.task_keys k WHERE ` + schema.KeyRange("k.id", key) + ` AND k.key = ` + key + ` AND k.scope = $1::text OFFSET 0)`
}

// onItsWay is true of a key with a message in the outbox or a queue, or a handoff that has not arrived.
func onItsWay(key string) string {
	return `((` + message.HasUnsent("key", "$1::text", key) + `
		OR ` + key + ` IN (SELECT key FROM {schema}.queued_intake WHERE scope = $1::text)
		OR EXISTS (SELECT FROM {schema}.task_pending WHERE key = ` + key + ` AND scope = $1::text AND state = 'queued' OFFSET 0))
			AND NOT EXISTS ` + rowsOfKey(key) + `
		OR EXISTS (SELECT unnest(handed_to) FROM ` + rowsOfKey(key) + ` k EXCEPT SELECT hop FROM ` + rowsOfKey(key) + ` k WHERE ` + schema.HasArrived + `))`
}

const parkedTask = `(SELECT * FROM {schema}.task_pending WHERE key = $2::text AND scope = $1::text AND state NOT IN ('conflict', 'queued') ORDER BY aside, id LIMIT 1)`

var (
	// A request, an earlier hop or a consumer that only listens must not hide the task's outcome by ending later.
	lastEnding = `SELECT consumer, outcome, result FROM ` + rowsOfKey("$2::text") + ` k WHERE finished_at IS NOT NULL
		ORDER BY subject IS NULL, coalesce(cardinality(handed_to), 0) > 0, outcome = 'done' AND coalesce(result, '') = '', finished_at DESC LIMIT 1`
	isPaused = `SELECT EXISTS (SELECT FROM {schema}.task_pending WHERE key = $2::text AND scope = $1::text AND state <> 'conflict' AND ` + pause.Covers("consumer") + `)`
	workLeft = `WITH RECURSIVE family(key) AS (SELECT $2::text
			UNION SELECT k.key FROM family f, LATERAL (SELECT key FROM {schema}.task_keys WHERE parent = f.key AND parent <> '' AND scope = $1::text OFFSET 0) k)
		SELECT ` + onItsWay("$2::text") + ` OR EXISTS (SELECT FROM {schema}.journal_answers WHERE id = $3::uuid AND state = 'open'),
			coalesce((SELECT max(cancelled) FROM ` + rowsOfKey("$2::text") + ` k),
				` + journal.StoredCancel("$4::uuid") + `, ''),
			EXISTS (SELECT FROM family f WHERE ` + onItsWay("f.key") + `
				OR EXISTS (SELECT FROM {schema}.task_pending WHERE key = f.key AND scope = $1::text AND state NOT IN ('conflict', 'queued') OFFSET 0)
				OR EXISTS (SELECT FROM {schema}.journal_answers WHERE key = f.key AND scope = $1::text AND kind = 'child' AND state = 'open' OFFSET 0)
				OR ` + message.HasUnsent("parent", "$1::text", "f.key") + `)`
)

// readState reads how a key stands at one moment.
func readState(ctx context.Context, db *pg.DB, scope, key string) (s State, err error) {
	var ending schema.Ending
	var result []byte
	var sent bool // A message with the key has been sent, and has not arrived.
	b := db.BeginBatch(pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly})
	b.Queue(`SELECT ` + pg.ByIndex)
	pg.Each(b.Queue(lastEnding, scope, key), func(rows pgx.Rows) error { return rows.Scan(&s.Consumer, &ending, &result) })
	pg.Each(b.Queue(`SELECT consumer, `+schema.TaskState+`, CASE WHEN state <> 'running' THEN reason ELSE '' END,
			CASE WHEN state <> 'running' THEN error ELSE '' END, CASE WHEN state = 'retrying' THEN due_at END FROM `+parkedTask+` p`, scope, key),
		func(rows pgx.Rows) error {
			return rows.Scan(&s.Consumer, &s.Phase, &s.Reason, &s.Error, pg.NullTime(&s.Until))
		})
	pg.Each(b.Queue(`SELECT w.name, w.kind,
			ARRAY(SELECT name FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open' AND kind = 'signal' ORDER BY name),
			ARRAY(SELECT child FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open' AND kind = 'child' ORDER BY name),
			coalesce((SELECT name FROM {schema}.journal_answers WHERE id = w.answers[1] AND kind = 'mailbox'), ''), w.deadline
		FROM `+parkedTask+` p, LATERAL (SELECT * FROM {schema}.journal_waits WHERE id = ANY (p.waits) OFFSET 0) w ORDER BY w.name`, scope, key),
		func(rows pgx.Rows) error {
			var w Wait
			err := rows.Scan(&w.Name, &w.Kind, &w.Signals, &w.Children, &w.Mailbox, pg.NullTime(&w.Until))
			s.addWait(w)
			return err
		})
	b.Queue(isPaused, scope, key).QueryRow(func(row pgx.Row) error { return row.Scan(&s.Paused) })
	journal.ReadUnread(b, []semel.Identity{{Scope: scope, Key: key}}, func(_ int, m journal.Unread) {
		s.Unread = append(s.Unread, Unread{Mailbox: m.Mailbox, ID: m.ID, Payload: m.Payload})
	})
	b.Queue(workLeft, scope, key, journal.ChildID(semel.Identity{Scope: scope, Key: key}).Arg(), journal.CancelID(scope, key).Arg()).
		QueryRow(func(row pgx.Row) error { return row.Scan(&sent, &s.Cancelled, &s.Unfinished) })
	keys, roster := journal.ReadKeys(b, scope, []string{key}, false), journal.ReadRoster(b)
	if err := db.ReadOnce(ctx, b); err != nil {
		return s, err
	}
	var awaited bool
	s.Behind, awaited = keys[key].Behind(roster)
	sent = sent || awaited
	s.Unfinished = s.Unfinished || sent
	if s.Phase == "" {
		s.setUnparked(sent, ending, result)
	}
	return s, nil
}
