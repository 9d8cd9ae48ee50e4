package journal

import (
	"context"
	"strings"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Conditions on a row of journal_effects.
const (
	// SettledAt is when its last call can no longer land. Until a caller has noted the Settle, that is the default.
	SettledAt = `(deadline + coalesce(settle, interval '1 min'))`
	// IsAbsentByNow is true if [schema.SaidAbsent] has taken effect, though no caller has come by to write it.
	IsAbsentByNow = `(` + schema.IsSaidAbsent + ` AND ` + SettledAt + ` <= now())`
)

func (e *Effect) saidAbsent() bool {
	return e.State == EffectUnknown && strings.HasPrefix(e.Error, schema.SaidAbsent)
}

// WriteAbsent closes a consumer's records that are absent by now and have no task to come by, so that they can be purged.
func WriteAbsent(ctx context.Context, db *pg.DB, consumer string) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.journal_effects SET state = 'failed', error = substr(error, length($2::text) + 1), token = gen_random_uuid(), updated_at = clock_timestamp()
			WHERE id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects e WHERE state IN ('calling', 'unknown', 'held') AND consumer || '' = $1::text AND `+IsAbsentByNow+`
				AND NOT EXISTS (SELECT FROM {schema}.task_pending p WHERE p.key = e.key AND p.scope = e.scope AND p.envelope IS NOT NULL OFFSET 0)
				AND NOT EXISTS (SELECT FROM {schema}.journal_effect_callers c WHERE c.effect = e.id OFFSET 0) FOR UPDATE SKIP LOCKED))`, consumer, schema.SaidAbsent)
	})
}

// noteDeclared stores with a record what a person who resolves it must be held to.
func (c *call) noteDeclared(ctx context.Context, id pg.ID) error {
	if c.Call == nil {
		return nil // The effect is not declared here.
	}
	shape := []byte("{}")
	if c.OutputShape != nil {
		shape = c.OutputShape()
	}
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	return c.run.DB.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.journal_effects SET settle = $2::interval, shape = $3::bytea
			WHERE id = $1::uuid AND (settle, shape) IS DISTINCT FROM ($2::interval, $3::bytea)`, id.Arg(), c.Settle, shape)
	})
}
