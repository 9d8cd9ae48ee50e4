package queue

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
)

// QueuedScope is how many of one scope's messages wait in a queue, parked ones apart.
type QueuedScope struct {
	Consumer, Scope string
	Count           int64
	Oldest          time.Time
	// The rest is about all the consumer's scopes. Unplaced is part of Total.
	Scopes, Total, Unplaced int64
	TotalOldest             time.Time
}

// ofConsumer is true of the rows of the consumer in $1, or of all if that is empty.
const ofConsumer = `$1::text IN ('', consumer)`

// QueuedScopes lists the scopes with the longest backlogs, up to limit for each consumer.
func QueuedScopes(ctx context.Context, db *pg.DB, consumer string, limit int) ([]QueuedScope, error) {
	return pg.Collect[QueuedScope](ctx, db, `SELECT consumer, scope, n, oldest, scopes, total, unplaced, total_oldest FROM (
			SELECT consumer, scope, count(*) AS n, min(stored_at) AS oldest,
				count(*) OVER whole AS scopes, (sum(count(*)) OVER whole)::bigint AS total,
				(sum(count(*) FILTER (WHERE unplaced)) OVER whole)::bigint AS unplaced, min(min(stored_at)) OVER whole AS total_oldest,
				row_number() OVER (whole ORDER BY count(*) DESC, scope) AS place
			FROM (SELECT consumer, scope, stored_at, false AS unplaced FROM {schema}.queued_tracks t JOIN {schema}.queued_entries e ON e.track = t.id
					WHERE `+ofConsumer+` AND e.parked IS NULL
				UNION ALL SELECT consumer, scope, stored_at, true FROM {schema}.queued_intake WHERE `+ofConsumer+` AND parked IS NULL) queued
			GROUP BY consumer, scope WINDOW whole AS (PARTITION BY consumer)) scopes
		WHERE place <= $2::int ORDER BY consumer, place`, consumer, limit)
}

// BlockedKey is an ordering key whose first task is parked.
type BlockedKey struct {
	Consumer, Scope, OrderingKey string
	// Key, State, Reason and Since are those of the first task.
	Key, State, Reason string
	Since              time.Time
	Behind             int64
	// The rest is about all the consumer's blocked keys. Stopped counts the tasks
	// that are behind a held or a dead one.
	Keys, TotalBehind, Stopped int64
}

// BlockedKeys lists up to limit for each consumer: first those that need a
// person, and then those with the most tasks behind them.
func BlockedKeys(ctx context.Context, db *pg.DB, consumer string, limit int) ([]BlockedKey, error) {
	return pg.Collect[BlockedKey](ctx, db, `SELECT consumer, scope, ordering_key, key, state, reason, created_at, behind, keys, total_behind, stopped FROM (
			SELECT *, count(*) OVER whole AS keys, (sum(behind) OVER whole)::bigint AS total_behind,
				coalesce(sum(behind) FILTER (WHERE state IN ('held', 'dead')) OVER whole, 0)::bigint AS stopped,
				row_number() OVER (whole ORDER BY state IN ('held', 'dead') DESC, behind DESC, ordering_key) AS place
			FROM (SELECT t.consumer, t.scope, t.ordering_key, e.key, p.state, p.reason, p.created_at,
					(SELECT count(*) FROM {schema}.queued_entries WHERE track = t.id AND task <> e.task) AS behind
				FROM (SELECT * FROM {schema}.queued_tracks WHERE `+ofConsumer+` AND ordering_key <> '') t,
					LATERAL (SELECT * `+firstEntries+` LIMIT 1) e, LATERAL (SELECT * `+parkedRow+` LIMIT 1) p
				WHERE e.parked IS NOT NULL) blocked
			WINDOW whole AS (PARTITION BY consumer)) keys
		WHERE place <= $2::int ORDER BY consumer, place`, consumer, limit)
}
