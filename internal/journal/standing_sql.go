package journal

import (
	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// CancelID is the id of the row of journal_answers that keeps a key's cancel for the tasks to come.
func CancelID(scope, key string) pg.ID { return pg.HashID("semel/cancel/v1", scope, key) }

// IsHopOf is true of the rows k of task_keys that a key has. A request is no task.
func IsHopOf(scope, key string) string {
	return schema.KeyRange("k.id", key) + ` AND k.key = ` + key + ` AND k.scope = ` + scope + `
		AND k.consumer || '' = ANY ((SELECT consumers FROM {schema}.task_roster)::text[])`
}

// CancelStands is true of a stored cancel a, unless its key has been purged and used again since.
var CancelStands = `NOT EXISTS (SELECT FROM {schema}.task_keys k WHERE ` + IsHopOf("a.scope", "a.key") + ` AND k.cancelled IS NULL
	AND (k.finished_at > a.settled_at OR k.outcome IS NULL AND k.hop = '' AND k.parent = '') OFFSET 0)`

// StoredCancel is the reason of the stored cancel with this id, or NULL.
func StoredCancel(id string) string {
	return `(SELECT a.error FROM {schema}.journal_answers a WHERE a.id = ` + id + ` AND ` + CancelStands + `)`
}

// LockKeys locks the rows of some keys, in the order of every claim.
func LockKeys(b *pg.Batch, scope string, keys []string) {
	b.Queue(`SELECT FROM {schema}.task_keys WHERE id = ANY (`+HopsOf+`) ORDER BY id FOR UPDATE`, scope, keys)
}

// HopsOf has the ids of all the rows in task_keys of the keys in $2, in the scope $1.
var HopsOf = `ARRAY(SELECT k.id FROM unnest($2::text[]) AS wanted(key),
	LATERAL (SELECT id FROM {schema}.task_keys k WHERE ` + IsHopOf("$1::text", "wanted.key") + ` OFFSET 0) k)`

func hopsStatement(lock string) string {
	return `SELECT wanted.key, k.consumer, k.hop, coalesce(k.subject, ''), k.last_seen, ` + schema.HasArrived + `, k.outcome IS NULL,
			k.outcome IS NOT DISTINCT FROM 'done', k.cancelled IS NOT NULL,
			k.outcome IS NULL AND (SELECT abandoning OR discarding FROM {schema}.task_pending WHERE id = k.id) IS TRUE, k.handed_to, k.handed_subjects
		FROM unnest($2::text[]) AS wanted(key),
			LATERAL (SELECT * FROM {schema}.task_keys k WHERE ` + IsHopOf("$1::text", "wanted.key") + ` OFFSET 0 ` + lock + `) k`
}

var readHops, lockHops = hopsStatement(""), hopsStatement("FOR UPDATE")

// ReadKeys reads the rows of some keys, and locks them if asked. The map is filled when the batch is sent.
func ReadKeys(b *pg.Batch, scope string, keys []string, lock bool) map[string]*KeyRows {
	byKey, statement := make(map[string]*KeyRows, len(keys)), readHops
	for _, key := range keys {
		byKey[key] = new(KeyRows)
	}
	if lock {
		statement = lockHops
	}
	pg.Each(b.Queue(statement, scope, keys), func(rows pgx.Rows) error {
		var key string
		var h hopRow
		err := rows.Scan(&key, &h.Consumer, &h.Hop.Hop, &h.subject, &h.lastSeen, &h.arrived, &h.unfinished, &h.done, &h.cancelled, &h.up,
			&h.handedTo, &h.handedSubjects)
		if err == nil {
			byKey[key].hops = append(byKey[key].hops, h)
		}
		return err
	})
	ids := pg.ColumnOf(keys, func(key string) pg.ID { return CancelID(scope, key) })
	pg.Each(b.Queue(`SELECT a.key FROM {schema}.journal_answers a WHERE id = ANY ($1::uuid[]) AND `+CancelStands, pg.IDArgs(ids)), func(rows pgx.Rows) error {
		var key string
		err := rows.Scan(&key)
		if err == nil {
			byKey[key].storedCancel = true
		}
		return err
	})
	return byKey
}

// ReadRoster returns a roster that is filled when the batch is sent.
func ReadRoster(b *pg.Batch) *Roster {
	roster := &Roster{bySubject: map[string][]route{}}
	b.Queue(`SELECT consumers FROM {schema}.task_roster`).QueryRow(func(row pgx.Row) error { return row.Scan(&roster.consumers) })
	pg.Each(b.Queue(`SELECT r.consumer, r.subject, c.watermark,
			(least(r.dropped_at, c.seen_at) < now() - (SELECT max(retention) FROM {schema}.task_consumers WHERE stream <> '')) IS NOT TRUE,
			r.dropped_at IS NOT NULL, (c.seen_at > now() - interval '1 hour') IS TRUE, c.filter, greatest(r.added_at, c.started_at)
		FROM {schema}.task_routes r LEFT JOIN {schema}.task_consumers c ON c.name = r.consumer
		WHERE r.consumer = ANY ((SELECT consumers FROM {schema}.task_roster)::text[])`), func(rows pgx.Rows) error {
		var r route
		err := rows.Scan(&r.consumer, &r.pattern, pg.NullTime(&r.watermark), &r.inUse, &r.dropped, &r.active, &r.filter, &r.since)
		roster.routes = append(roster.routes, r)
		return err
	})
	return roster
}
