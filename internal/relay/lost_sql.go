package relay

import (
	"cmp"
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// lostTimeOf spans the losses in which a message may have been sent: if it is older than the loss, if its root is, or if that
// is not known yet. Once the consumer's retention has passed, a key that comes again is new.
const lostTimeOf = `SELECT min(coalesce(survived_at, 'epoch')), max(noticed_at) FROM {schema}.recovery_losses l
	WHERE recovered_at IS NULL OR noticed_at > $3::timestamptz
		OR recovered_at > now() - (SELECT retention FROM {schema}.task_consumers WHERE name = l.consumer) AND (NOT roots_noted OR ` + schema.AnyOldRoot + `)`

// readLostTime is zero unless one of the messages may have been sent in lost commits.
func readLostTime(ctx context.Context, db *pg.DB, rows []*message.Outgoing) (lost timeSpan, err error) {
	scopes := pg.ColumnOf(rows, func(o *message.Outgoing) string { return o.Identity.Scope })
	roots := pg.ColumnOf(rows, func(o *message.Outgoing) string {
		id, _ := semel.FromHeader(o.Message.Header)
		return cmp.Or(id.Root, o.Identity.Key)
	})
	oldest := slices.MinFunc(rows, func(a, b *message.Outgoing) int { return a.CreatedAt.Compare(b.CreatedAt) })
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(lostTimeOf, scopes, roots, pg.TimeArg(oldest.CreatedAt)).
			QueryRow(func(row pgx.Row) error { return row.Scan(pg.NullTime(&lost.from), pg.NullTime(&lost.until)) })
	})
	return lost, err
}

// taker is a consumer of this schema, with the subjects of its handlers.
type taker struct {
	Name, Durable string
	Subjects      []string
}

func readTakers(ctx context.Context, db *pg.DB, stream string) ([]taker, error) {
	return pg.Collect[taker](ctx, db, `SELECT c.name, c.durable, array_agg(r.subject) FROM {schema}.task_consumers c
		JOIN {schema}.task_routes r ON r.consumer = c.name WHERE c.stream = $1::text AND c.renamed_at IS NULL GROUP BY c.name`, stream)
}

// missingTasks has the ids of those of the messages' tasks that a consumer has no key for.
func missingTasks(ctx context.Context, db *pg.DB, consumer string, rows []*message.Outgoing) (missing map[pg.ID]bool, err error) {
	ids := pg.ColumnOf(rows, func(o *message.Outgoing) pg.ID { return schema.TaskID(consumer, o.Identity) })
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.ReturnedIDs(b.Queue(`SELECT id FROM unnest($1::uuid[]) wanted(id)
			WHERE NOT EXISTS (SELECT FROM {schema}.task_keys WHERE id = wanted.id AND `+schema.HasArrived+` OFFSET 0)`, pg.IDArgs(ids)),
			func(found map[pg.ID]bool) { missing = found })
	})
	return missing, err
}
