package journal

import (
	"context"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// HasNoUndo is true of a row of journal_effects that abandoning its task would leave as it is.
const HasNoUndo = `(NOT undoable AND undoes IS NULL)`

// FlagStandingCalls asks a person to look at the calls of a cancelled task that were made and
// cannot be undone. Each time it also drops, from a sample of the flags, those whose calls have been purged.
func FlagStandingCalls(ctx context.Context, db *pg.DB, consumer string, id semel.Identity) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`WITH flagged AS (INSERT INTO {schema}.journal_standing SELECT id FROM {schema}.journal_effects
				WHERE `+calledByTask+` AND state || '' = 'done' AND `+HasNoUndo+` ON CONFLICT DO NOTHING RETURNING effect)
			DELETE FROM {schema}.journal_standing WHERE EXISTS (TABLE flagged) AND effect = ANY (ARRAY(SELECT effect FROM (
					SELECT effect FROM {schema}.journal_standing WHERE effect > (SELECT gen_random_uuid()) ORDER BY effect LIMIT 20) s
				WHERE NOT EXISTS (SELECT FROM {schema}.journal_effects WHERE id = s.effect OFFSET 0)))`,
			id.Key, id.Scope, consumer, id.Hop, schema.TaskID(consumer, id).Arg())
	})
}
