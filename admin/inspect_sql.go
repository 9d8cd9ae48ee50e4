package admin

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// keyRecord is a row of keys.
type keyRecord struct {
	Consumer, Key, Hop, Root, Parent string
	// State is the outcome, or else the state in pending.
	State                string
	Attempts, Duplicates int
	LastSeen             time.Time
	FinishedAt           *time.Time
	Result               []byte
	Cancelled            *string
}

// attemptRecord is a row of attempts.
type attemptRecord struct {
	At                   time.Time
	Consumer, Hop        string
	Attempt              int
	State, Reason, Error string
}

// memoRecord is a row of memos, with the start of its value.
type memoRecord struct {
	At                  time.Time
	Consumer, Hop, Name string
	Value               []byte
}

// queuedRecord is a task in a consumer's queue that has not run yet.
type queuedRecord struct {
	StoredAt              time.Time
	Consumer, OrderingKey string
}

// queuedMessages has the messages in all queues, whether or not they have been placed.
const queuedMessages = `(SELECT task, consumer, scope, key, ordering_key, route, stored_at, envelope FROM {schema}.queued_intake
	UNION ALL SELECT e.task, r.consumer, r.scope, e.key, r.ordering_key, e.route, e.stored_at, e.envelope
		FROM {schema}.queued_entries e, LATERAL (SELECT * FROM {schema}.queued_tracks WHERE id = e.track OFFSET 0) r)`

// history is what the tables with no View hold for a key in a scope.
type history struct {
	Keys, Children []keyRecord
	Attempts       []attemptRecord
	Memos          []memoRecord
	Queued         []queuedRecord
	OtherScopes    []string
}

// readHistory reads up to limit rows for each part, and of the attempts the newest.
// The concatenations and offsets keep the planner on the indexes of keys.
func readHistory(ctx context.Context, db *pg.DB, scope, key string, limit int) (h history, err error) {
	keys := func(result, condition string) string {
		return `SELECT consumer, key, hop, root, parent,
			coalesce(outcome, (SELECT ` + schema.TaskState + ` FROM {schema}.task_pending WHERE id = k.id), 'held'),
			attempts, duplicates, last_seen, finished_at, ` + result + `, cancelled
			FROM (SELECT * FROM {schema}.task_keys WHERE scope = $2::text AND ` + condition + ` AND ` + schema.HasArrived + ` LIMIT $3::int) k
			ORDER BY coalesce(finished_at, last_seen), id`
	}
	ofKey := schema.KeyRange("id", "$1::text") + ` AND key = $1::text`
	if h.Keys, err = pg.Collect[keyRecord](ctx, db, keys("result", ofKey), key, scope, limit); err != nil {
		return h, err
	}
	h.Children, err = pg.Collect[keyRecord](ctx, db, keys("NULL::bytea", `parent = $1::text AND parent <> '' AND key <> $1::text`), key, scope, limit)
	if err != nil {
		return h, err
	}
	h.Attempts, err = pg.Collect[attemptRecord](ctx, db, `SELECT at, consumer, hop, attempt, state, reason, error FROM {schema}.task_attempts
		WHERE key = $1::text AND scope = $2::text ORDER BY seq + 0 DESC LIMIT $3::int`, key, scope, limit)
	if err != nil {
		return h, err
	}
	h.Memos, err = pg.Collect[memoRecord](ctx, db, `SELECT created_at, consumer, hop, name, substr(value, 1, $4::int) FROM {schema}.journal_memos
		WHERE key = $1::text AND scope = $2::text ORDER BY created_at LIMIT $3::int`, key, scope, limit, 2*schema.MaxError)
	if err != nil {
		return h, err
	}
	queued := queuedMessages + ` q WHERE ` + schema.KeyRange("q.task", "$1::text") + ` AND q.key = $1::text`
	h.Queued, err = pg.Collect[queuedRecord](ctx, db, `SELECT stored_at, consumer, ordering_key FROM `+queued+` AND scope = $2::text
		AND NOT EXISTS (SELECT FROM {schema}.task_keys WHERE id = q.task AND `+schema.HasArrived+` OFFSET 0) ORDER BY stored_at LIMIT $3::int`, key, scope, limit)
	if err != nil {
		return h, err
	}
	err = db.Pool().QueryRow(ctx, db.SQL(`SELECT ARRAY(SELECT scope FROM (
			SELECT scope FROM {schema}.task_keys WHERE `+ofKey+` UNION SELECT scope FROM {schema}.task_pending WHERE key = $1::text
			UNION SELECT scope FROM {schema}.journal_effects WHERE key = $1::text UNION SELECT scope FROM `+queued+`) s
		WHERE scope <> $2::text ORDER BY 1 LIMIT $3::int)`), key, scope, limit).Scan(&h.OtherScopes)
	return h, err
}
