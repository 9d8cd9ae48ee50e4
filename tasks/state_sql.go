package tasks

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// keyState is what Postgres has of a key, at one moment.
type keyState struct {
	Consumer string
	// State and the four fields after it are those of an unfinished task.
	State         schema.State
	Reason, Error string
	DueAt         time.Time
	Waits         []openWait
	// Ending and Result are those of the last task to finish.
	Ending schema.Ending
	Result []byte

	Cancelled string
	// OnItsWay is set if a message with the key has been sent and has not arrived.
	OnItsWay bool
	// Unfinished is set if the key, or one that descends from it, has work left.
	Unfinished bool
}

// openWait is a wait that a task is parked on.
type openWait struct {
	Name, Kind        string
	Signals, Children []string
	Until             time.Time
}

// rowsOfKey has the rows in keys of the key that the expression gives, in the scope $1.
func rowsOfKey(key string) string {
	return `(SELECT * FROM {schema}.task_keys k WHERE ` + schema.KeyRange("k.id", key) + ` AND k.key = ` + key + ` AND k.scope = $1::text OFFSET 0)`
}

// onItsWay is true of a key with a message in the outbox or a queue, or a handoff that has not arrived.
func onItsWay(key string) string {
	return `((` + message.HasUnsent("key", "$1::text", key) + `
		OR ` + key + ` IN (SELECT key FROM {schema}.queued_intake WHERE scope = $1::text)
		OR EXISTS (SELECT FROM {schema}.queued_entries q WHERE ` + schema.KeyRange("q.task", key) + ` AND q.key = ` + key + `
			AND (SELECT scope FROM {schema}.queued_tracks WHERE id = q.track) = $1::text OFFSET 0))
			AND NOT EXISTS ` + rowsOfKey(key) + `
		OR EXISTS (SELECT unnest(handed_to) FROM ` + rowsOfKey(key) + ` k EXCEPT SELECT hop FROM ` + rowsOfKey(key) + ` k))`
}

const parkedTask = `(SELECT * FROM {schema}.task_pending WHERE key = $2::text AND scope = $1::text AND state <> 'conflict' ORDER BY aside, id LIMIT 1)`

var (
	lastEnding = `SELECT consumer, outcome, result FROM ` + rowsOfKey("$2::text") + ` k WHERE finished_at IS NOT NULL ORDER BY finished_at DESC LIMIT 1`
	workLeft   = `WITH RECURSIVE family(key) AS (SELECT $2::text
			UNION SELECT k.key FROM family f, LATERAL (SELECT key FROM {schema}.task_keys WHERE parent = f.key AND parent <> '' AND scope = $1::text OFFSET 0) k)
		SELECT ` + onItsWay("$2::text") + ` OR EXISTS (SELECT FROM {schema}.journal_answers WHERE id = $3::uuid AND state = 'open'),
			coalesce((SELECT max(cancelled) FROM ` + rowsOfKey("$2::text") + ` k),
				(SELECT max(error) FROM {schema}.journal_answers WHERE key = $2::text AND scope = $1::text AND kind = 'cancel'), ''),
			EXISTS (SELECT FROM family f WHERE ` + onItsWay("f.key") + `
				OR EXISTS (SELECT FROM {schema}.task_pending WHERE key = f.key AND scope = $1::text AND state <> 'conflict' OFFSET 0)
				OR EXISTS (SELECT FROM {schema}.journal_answers WHERE key = f.key AND scope = $1::text AND kind = 'child' AND state = 'open' OFFSET 0)
				OR ` + message.HasUnsent("parent", "$1::text", "f.key") + `)`
)

// readKeyState reads how a key stands.
func readKeyState(ctx context.Context, db *pg.DB, scope, key string) (k keyState, err error) {
	b := db.NewBatch()
	b.Pgx.BeginTx(pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly})
	b.Queue(`SELECT ` + pg.ByIndex)
	pg.Each(b.Queue(lastEnding, scope, key), func(rows pgx.Rows) error { return rows.Scan(&k.Consumer, &k.Ending, &k.Result) })
	pg.Each(b.Queue(`SELECT consumer, `+schema.TaskState+`, CASE WHEN state <> 'running' THEN reason ELSE '' END,
			CASE WHEN state <> 'running' THEN error ELSE '' END, CASE WHEN state = 'retrying' THEN due_at END FROM `+parkedTask+` p`, scope, key),
		func(rows pgx.Rows) error {
			return rows.Scan(&k.Consumer, &k.State, &k.Reason, &k.Error, pg.NullTime(&k.DueAt))
		})
	pg.Each(b.Queue(`SELECT w.name, w.kind,
			ARRAY(SELECT name FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open' AND kind = 'signal' ORDER BY name),
			ARRAY(SELECT child FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open' AND kind = 'child' ORDER BY name), w.deadline
		FROM `+parkedTask+` p, LATERAL (SELECT * FROM {schema}.journal_waits WHERE id = ANY (p.waits) OFFSET 0) w ORDER BY w.name`, scope, key),
		func(rows pgx.Rows) error {
			var w openWait
			err := rows.Scan(&w.Name, &w.Kind, &w.Signals, &w.Children, pg.NullTime(&w.Until))
			k.Waits = append(k.Waits, w)
			return err
		})
	b.Queue(workLeft, scope, key, journal.ChildID(semel.Identity{Scope: scope, Key: key}).Arg()).
		QueryRow(func(row pgx.Row) error { return row.Scan(&k.OnItsWay, &k.Cancelled, &k.Unfinished) })
	if err := db.ReadOnce(ctx, b); err != nil {
		return k, err
	}
	k.Unfinished = k.Unfinished || k.OnItsWay
	return k, nil
}
