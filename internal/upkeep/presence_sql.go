package upkeep

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
)

// The kinds of [Copy].
const (
	CopyWorker = "worker"
	CopyRelay  = "relay"
)

// Copy is one running worker or relay.
type Copy struct {
	ID             string // a UUID
	Kind, Consumer string
	Version        string
	SchemaVersion  int
	Host           string
	PID            int
}

// renewCopy records that c is alive for the given time, and that its consumer
// has been seen. It waits for no row but its own.
func renewCopy(ctx context.Context, db *pg.DB, c Copy, alive time.Duration) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`WITH seen AS (UPDATE {schema}.task_consumers SET seen_at = now() WHERE name = (
					SELECT name FROM {schema}.task_consumers WHERE name = $3::text FOR NO KEY UPDATE SKIP LOCKED)),
				lapsed AS (DELETE FROM {schema}.upkeep_copies WHERE id = ANY (ARRAY(
					SELECT id FROM {schema}.upkeep_copies WHERE alive_until < now() - interval '1 hour' AND id <> $1::text::uuid FOR UPDATE SKIP LOCKED)))
			INSERT INTO {schema}.upkeep_copies (id, kind, consumer, version, schema_version, host, pid, alive_until)
			VALUES ($1::text::uuid, $2::text, $3::text, $4::text, $5::int, $6::text, $7::int, now() + $8::bigint * interval '1 ms')
			ON CONFLICT (id) DO UPDATE SET alive_until = excluded.alive_until`,
			c.ID, c.Kind, c.Consumer, c.Version, c.SchemaVersion, c.Host, c.PID, alive.Milliseconds())
	})
}

// removeCopy records that a copy has stopped.
func removeCopy(ctx context.Context, db *pg.DB, id string) error {
	return db.Do(ctx, func(b *pg.Batch) { b.Queue(`DELETE FROM {schema}.upkeep_copies WHERE id = $1::text::uuid`, id) })
}

// LiveCopies lists the copies that have been renewed in time, by kind, consumer and version.
func LiveCopies(ctx context.Context, db *pg.DB) ([]Copy, error) {
	return pg.Collect[Copy](ctx, db, `SELECT id::text, kind, consumer, version, schema_version, host, pid
		FROM {schema}.upkeep_copies WHERE alive_until > now() ORDER BY kind DESC, consumer, version, started_at`)
}
