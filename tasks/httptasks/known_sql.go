package httptasks

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// use is one consumer's task or request under a key.
type use struct {
	consumer, hop string
	// subject is empty for a request, and for a task that schema version 2 stored.
	subject string
	stored  task.Stored
	// queued is set if it has not claimed its key, and so has a payload in place of a fingerprint.
	queued  bool
	payload []byte
}

var usesOfKey = `WITH claimed AS (SELECT consumer, hop, coalesce(subject, ''), fingerprint, content_fingerprint, false, NULL::bytea
		FROM {schema}.task_keys WHERE ` + schema.KeyRange("id", "$2::text") + ` AND key = $2::text AND scope = $1::text AND ` + schema.HasArrived + `),
	queued AS (SELECT consumer, hop, subject, payload, stored_at FROM {schema}.task_pending
			WHERE key = $2::text AND scope = $1::text AND state <> 'conflict'
		UNION ALL SELECT consumer, hop, subject, payload, stored_at FROM {schema}.queued_intake
			WHERE key = $2::text AND scope = $1::text AND NOT parked)
	SELECT * FROM claimed
	UNION ALL (SELECT consumer, hop, subject, NULL, NULL, true, CASE WHEN $3::boolean THEN payload END FROM queued
		WHERE NOT EXISTS (SELECT FROM claimed) ORDER BY stored_at LIMIT 1)`

// readUses returns the uses that have claimed a key or, if none has, the first that is queued.
func readUses(ctx context.Context, db *pg.DB, scope, key string, withPayload bool) (uses []use, err error) {
	b := db.BeginBatch(pgx.TxOptions{IsoLevel: pgx.ReadCommitted, AccessMode: pgx.ReadOnly})
	b.Queue(`SELECT ` + pg.ByIndex)
	pg.Each(b.Queue(usesOfKey, scope, key, withPayload), func(rows pgx.Rows) error {
		var u use
		err := rows.Scan(&u.consumer, &u.hop, &u.subject, &u.stored.Fingerprint, &u.stored.Content, &u.queued, &u.payload)
		uses = append(uses, u)
		return err
	})
	err = db.ReadOnce(ctx, b)
	return uses, err
}
