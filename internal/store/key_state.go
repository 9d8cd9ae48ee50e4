package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
)

// KeyState is what Postgres has of a key, at one moment.
type KeyState struct {
	Consumer string
	// State and the four fields after it are those of an unfinished task.
	State         State
	Reason, Error string
	DueAt         time.Time
	Waits         []OpenWait
	// Ending and Result are those of the last task to finish.
	Ending Ending
	Result []byte

	Cancelled string
	// OnItsWay is set if a message with the key has been sent and has not arrived.
	OnItsWay bool
	// Unfinished is set if the key, or one that descends from it, has work left.
	Unfinished bool
}

// OpenWait is a wait that a task is parked on.
type OpenWait struct {
	Name, Kind        string
	Signals, Children []string
	Until             time.Time
}

// rowsOfKey has the rows in keys of the key that the expression gives, in the scope $1.
func rowsOfKey(key string) string {
	return `(SELECT * FROM {schema}.keys k WHERE ` + keyRange("k.id", key) + ` AND k.key = ` + key + ` AND k.scope = $1::text OFFSET 0)`
}

// onItsWay is true of a key with a message in the outbox or a queue, or a handoff that has not arrived.
func onItsWay(key string) string {
	return `((` + hasUnsent("key", "$1::text", key) + `
		OR ` + key + ` IN (SELECT key FROM {schema}.queue_intake WHERE scope = $1::text)
		OR EXISTS (SELECT FROM {schema}.queue_entries q WHERE ` + keyRange("q.task", key) + ` AND q.key = ` + key + `
			AND (SELECT scope FROM {schema}.queue_tracks WHERE id = q.track) = $1::text OFFSET 0))
			AND NOT EXISTS ` + rowsOfKey(key) + `
		OR EXISTS (SELECT unnest(handed_to) FROM ` + rowsOfKey(key) + ` k EXCEPT SELECT hop FROM ` + rowsOfKey(key) + ` k))`
}

const parkedTask = `(SELECT * FROM {schema}.pending WHERE key = $2::text AND scope = $1::text AND state <> 'conflict' ORDER BY aside, id LIMIT 1)`

var (
	lastEnding = `SELECT consumer, outcome, result FROM ` + rowsOfKey("$2::text") + ` k WHERE finished_at IS NOT NULL ORDER BY finished_at DESC LIMIT 1`
	workLeft   = `WITH RECURSIVE family(key) AS (SELECT $2::text
			UNION SELECT k.key FROM family f, LATERAL (SELECT key FROM {schema}.keys WHERE parent = f.key AND parent <> '' AND scope = $1::text OFFSET 0) k)
		SELECT ` + onItsWay("$2::text") + ` OR EXISTS (SELECT FROM {schema}.answers WHERE id = $3::uuid AND state = 'open'),
			coalesce((SELECT max(cancelled) FROM ` + rowsOfKey("$2::text") + ` k),
				(SELECT max(error) FROM {schema}.answers WHERE key = $2::text AND scope = $1::text AND kind = 'cancel'), ''),
			EXISTS (SELECT FROM family f WHERE ` + onItsWay("f.key") + `
				OR EXISTS (SELECT FROM {schema}.pending WHERE key = f.key AND scope = $1::text AND state <> 'conflict' OFFSET 0)
				OR EXISTS (SELECT FROM {schema}.answers WHERE key = f.key AND scope = $1::text AND kind = 'child' AND state = 'open' OFFSET 0)
				OR ` + hasUnsent("parent", "$1::text", "f.key") + `)`
)

// KeyState reads how a key stands.
func (s *Store) KeyState(ctx context.Context, scope, key string) (k KeyState, err error) {
	b := s.NewBatch()
	b.batch.BeginTx(pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly})
	b.queue(`SELECT ` + byIndex)
	each(b.queue(lastEnding, scope, key), func(rows pgx.Rows) error { return rows.Scan(&k.Consumer, &k.Ending, &k.Result) })
	each(b.queue(`SELECT consumer, `+taskState+`, CASE WHEN state <> 'running' THEN reason ELSE '' END,
			CASE WHEN state <> 'running' THEN error ELSE '' END, CASE WHEN state <> 'running' THEN due_at END FROM `+parkedTask+` p`, scope, key),
		func(rows pgx.Rows) error {
			return rows.Scan(&k.Consumer, &k.State, &k.Reason, &k.Error, nullTime{&k.DueAt})
		})
	each(b.queue(`SELECT w.name, w.kind,
			ARRAY(SELECT name FROM {schema}.answers WHERE id = ANY (w.answers) AND state = 'open' AND kind = 'signal' ORDER BY name),
			ARRAY(SELECT child FROM {schema}.answers WHERE id = ANY (w.answers) AND state = 'open' AND kind = 'child' ORDER BY name), w.deadline
		FROM `+parkedTask+` p, LATERAL (SELECT * FROM {schema}.waits WHERE id = ANY (p.waits) OFFSET 0) w ORDER BY w.name`, scope, key),
		func(rows pgx.Rows) error {
			var w OpenWait
			err := rows.Scan(&w.Name, &w.Kind, &w.Signals, &w.Children, nullTime{&w.Until})
			k.Waits = append(k.Waits, w)
			return err
		})
	b.queue(workLeft, scope, key, ChildID(semel.Identity{Scope: scope, Key: key}).arg()).
		QueryRow(func(row pgx.Row) error { return row.Scan(&k.OnItsWay, &k.Cancelled, &k.Unfinished) })
	b.commit()
	tx, err := s.Begin(ctx, b)
	if err != nil {
		return k, err
	}
	tx.End(ctx)
	k.Unfinished = k.Unfinished || k.OnItsWay
	return k, nil
}
