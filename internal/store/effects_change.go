package store

import (
	"context"

	"github.com/semel/semel/internal/text"
)

// Change is a compare-and-set on a record.
type Change struct {
	ID ID
	// The record must have this token. Or, for what a call itself reports,
	// this attempt and one of the states From: others may have marked it
	// unknown meanwhile, which is no reason to lose the answer.
	Token   ID
	Attempt int
	From    []string

	To     EffectState
	Output []byte
	Error  string
	// Wake is for a change that settles an unknown outcome. It makes due the tasks
	// that are held for one, which an operator would find nothing to resolve for.
	Wake bool
}

// heldForEffect is true of the rows of pending that may be held for the effect $1.
const heldForEffect = `id = ANY (` + tasksOfEffects + `) AND state = 'held' AND reason IN ('effect_unknown', 'effect_partial')`

// tasksOfEffects is the tasks, in any consumer and hop, that have the key of one
// of the effects in $1 or have used one under another key.
const tasksOfEffects = `ARRAY(SELECT p.id FROM {schema}.effects e, LATERAL (
		SELECT id FROM {schema}.pending WHERE key = e.key AND scope = e.scope AND NOT aside OFFSET 0) p WHERE e.id = ANY ($1::uuid[])
	UNION ALL SELECT task FROM {schema}.effect_callers WHERE effect = ANY ($1::uuid[]))`

// ChangeEffect applies c and reports whether the record was as expected. What
// the call says about the provider's health is recorded with it.
//
// No wake-up is lost. A task that is being parked holds the record, through
// EffectUnchanged. So either it sees this change, or the change waits for its
// commit and the wake-up, a later statement, sees its row.
func (s *Store) ChangeEffect(ctx context.Context, c Change, health Health) (changed bool, err error) {
	token, ids := NewToken(), idArgs([]ID{c.ID})
	err = s.do(ctx, func(b *Batch) {
		if c.Wake { // Everyone locks tasks before effects.
			b.queue(`SELECT FROM {schema}.pending WHERE `+heldForEffect+` ORDER BY id FOR UPDATE`, ids)
		}
		b.queue(`UPDATE {schema}.effects SET state = $5::text, output = coalesce($6::bytea, output), error = $7::text,
				token = $8::uuid, updated_at = clock_timestamp()
			WHERE id = $1::uuid AND (token = $2::uuid AND ($5::text <> 'failed' OR state <> 'held') OR attempt = $3::int AND state = ANY ($4::text[]))`,
			c.ID.arg(), c.Token.arg(), c.Attempt, c.From, string(c.To), c.Output, text.Clip(c.Error, MaxError), token.arg()).
			Exec(affected(&changed))
		if c.Wake {
			b.queue(`UPDATE {schema}.pending SET state = 'retrying', due_at = now(), updated_at = now() WHERE `+heldForEffect+`
				AND EXISTS (SELECT FROM {schema}.effects WHERE id = ANY ($1::uuid[]) AND token = $2::uuid)`, ids, token.arg())
		}
		b.health(c.ID, health)
	})
	return changed, err
}

// FaultOutput gives a record that is done with this output an error, which such
// a record otherwise never has.
func (s *Store) FaultOutput(ctx context.Context, id ID, output []byte, why string) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.effects SET error = $2::text WHERE id = $1::uuid AND state = 'done'
			AND coalesce(output, '') = coalesce($3::bytea, '')`, id.arg(), text.Clip(why, MaxError), output)
	})
}
