package store

import (
	"context"
	"time"
)

// KeyRecord is a row of keys.
type KeyRecord struct {
	Consumer, Key, Hop, Root, Parent string
	// State is the outcome, or else the state in pending.
	State                string
	Attempts, Duplicates int
	LastSeen             time.Time
	FinishedAt           *time.Time
	Result               []byte
	Cancelled            *string
}

// AttemptRecord is a row of attempts.
type AttemptRecord struct {
	At                   time.Time
	Consumer, Hop        string
	Attempt              int
	State, Reason, Error string
}

// MemoRecord is a row of memos, with the start of its value.
type MemoRecord struct {
	At                  time.Time
	Consumer, Hop, Name string
	Value               []byte
}

// QueuedRecord is a task in a consumer's queue that has not run yet.
type QueuedRecord struct {
	StoredAt              time.Time
	Consumer, OrderingKey string
}

// queuedMessages has the messages in all queues, whether or not they have been placed.
const queuedMessages = `(SELECT task, consumer, scope, key, ordering_key, route, stored_at, envelope FROM {schema}.queue_intake
	UNION ALL SELECT e.task, r.consumer, r.scope, e.key, r.ordering_key, e.route, e.stored_at, e.envelope
		FROM {schema}.queue_entries e, LATERAL (SELECT * FROM {schema}.queue_tracks WHERE id = e.track OFFSET 0) r)`

// History is what the tables with no View hold for a key in a scope.
type History struct {
	Keys, Children []KeyRecord
	Attempts       []AttemptRecord
	Memos          []MemoRecord
	Queued         []QueuedRecord
	OtherScopes    []string
}

// History reads up to limit rows for each part, and of the attempts the newest.
// The concatenations and offsets keep the planner on the indexes of keys.
func (s *Store) History(ctx context.Context, scope, key string, limit int) (h History, err error) {
	keys := func(result, condition string) string {
		return `SELECT consumer, key, hop, root, parent,
			coalesce(outcome, (SELECT ` + taskState + ` FROM {schema}.pending WHERE id = k.id), 'held'),
			attempts, duplicates, last_seen, finished_at, ` + result + `, cancelled
			FROM (SELECT * FROM {schema}.keys WHERE scope = $2::text AND ` + condition + ` AND NOT ` + storedCancel + ` LIMIT $3::int) k
			ORDER BY coalesce(finished_at, last_seen), id`
	}
	ofKey := keyRange("id", "$1::text") + ` AND key = $1::text`
	if h.Keys, err = collect[KeyRecord](ctx, s, keys("result", ofKey), key, scope, limit); err != nil {
		return h, err
	}
	h.Children, err = collect[KeyRecord](ctx, s, keys("NULL::bytea", `parent = $1::text AND parent <> '' AND key <> $1::text`), key, scope, limit)
	if err != nil {
		return h, err
	}
	h.Attempts, err = collect[AttemptRecord](ctx, s, `SELECT at, consumer, hop, attempt, state, reason, error FROM {schema}.attempts
		WHERE key = $1::text AND scope = $2::text ORDER BY seq + 0 DESC LIMIT $3::int`, key, scope, limit)
	if err != nil {
		return h, err
	}
	h.Memos, err = collect[MemoRecord](ctx, s, `SELECT created_at, consumer, hop, name, substr(value, 1, $4::int) FROM {schema}.memos
		WHERE key = $1::text AND scope = $2::text ORDER BY created_at LIMIT $3::int`, key, scope, limit, 2*MaxError)
	if err != nil {
		return h, err
	}
	queued := queuedMessages + ` q WHERE ` + keyRange("q.task", "$1::text") + ` AND q.key = $1::text`
	h.Queued, err = collect[QueuedRecord](ctx, s, `SELECT stored_at, consumer, ordering_key FROM `+queued+` AND scope = $2::text
		AND NOT EXISTS (SELECT FROM {schema}.keys WHERE id = q.task AND NOT `+storedCancel+` OFFSET 0) ORDER BY stored_at LIMIT $3::int`, key, scope, limit)
	if err != nil {
		return h, err
	}
	err = s.pool.QueryRow(ctx, s.SQL(`SELECT ARRAY(SELECT scope FROM (
			SELECT scope FROM {schema}.keys WHERE `+ofKey+` UNION SELECT scope FROM {schema}.pending WHERE key = $1::text
			UNION SELECT scope FROM {schema}.effects WHERE key = $1::text UNION SELECT scope FROM `+queued+`) s
		WHERE scope <> $2::text ORDER BY 1 LIMIT $3::int)`), key, scope, limit).Scan(&h.OtherScopes)
	return h, err
}
