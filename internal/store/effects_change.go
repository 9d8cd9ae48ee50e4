package store

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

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
	// Health is what the call says about its provider.
	Health Health

	// Changed is the answer: whether the record was as expected.
	Changed bool
}

// heldForEffect is true of the rows of pending that may be held for the effect $1.
const heldForEffect = `id = ANY (` + tasksOfEffects + `) AND state = 'held' AND reason IN ('effect_unknown', 'effect_partial')`

// tasksOfEffects is the tasks, in any consumer and hop, that have the key of one
// of the effects in $1 or have used one under another key.
const tasksOfEffects = `ARRAY(SELECT p.id FROM {schema}.effects e, LATERAL (
		SELECT id FROM {schema}.pending WHERE key = e.key AND scope = e.scope AND NOT aside OFFSET 0) p WHERE e.id = ANY ($1::uuid[])
	UNION ALL SELECT task FROM {schema}.effect_callers WHERE effect = ANY ($1::uuid[]))`

var changeEffects = newBulk(1, `id uuid, token uuid, attempt int, states text, state text, output bytea, error text, next_token uuid`, `
	UPDATE {schema}.effects e SET state = r.state, output = coalesce(r.output, e.output), error = r.error,
		token = r.next_token, updated_at = clock_timestamp()
	FROM {rows} WHERE e.id = ANY (ARRAY[r.id]) AND (e.token = r.token AND (r.state <> 'failed' OR e.state <> 'held')
		OR e.attempt = r.attempt AND e.state = ANY (string_to_array(r.states, ' ')))
	RETURNING e.id`)

// ChangeEffects applies changes to distinct records, and sets their Changed.
//
// No wake-up is lost. A task that is being parked holds the record, through
// EffectUnchanged. So either it sees the change, or the change waits for its
// commit and the wake-up, a later statement, sees its row.
func (s *Store) ChangeEffects(ctx context.Context, changes []*Change) error {
	tokens := make(map[ID]ID, len(changes))
	var waking []ID
	for _, c := range changes {
		tokens[c.ID] = NewToken()
		if c.Wake {
			waking = append(waking, c.ID)
		}
	}
	return s.doShared(ctx, len(changes), func(b *Batch) {
		if len(waking) > 0 { // Everyone locks tasks before effects.
			b.queue(`SELECT FROM {schema}.pending WHERE `+heldForEffect+` ORDER BY id FOR UPDATE`, idArgs(waking))
		}
		q := b.queue(changeEffects.of(len(changes)),
			column(changes, func(c *Change) pgtype.UUID { return c.ID.arg() }),
			column(changes, func(c *Change) pgtype.UUID { return c.Token.arg() }),
			column(changes, func(c *Change) int { return c.Attempt }),
			column(changes, func(c *Change) string { return strings.Join(c.From, " ") }),
			column(changes, func(c *Change) string { return string(c.To) }),
			column(changes, func(c *Change) []byte { return c.Output }),
			column(changes, func(c *Change) string { return text.Clip(c.Error, MaxError) }),
			column(changes, func(c *Change) pgtype.UUID { return tokens[c.ID].arg() }))
		returnedIDs(q, func(changed map[ID]bool) {
			for _, c := range changes {
				c.Changed = changed[c.ID]
			}
		})
		for _, id := range waking {
			b.queue(`UPDATE {schema}.pending SET state = 'retrying', due_at = now(), updated_at = now() WHERE `+heldForEffect+`
				AND EXISTS (SELECT FROM {schema}.effects WHERE id = ANY ($1::uuid[]) AND token = $2::uuid)`, idArgs([]ID{id}), tokens[id].arg())
		}
		b.noteHealth(changes)
	})
}

// noteHealth passes over a call that says what the last call of its effect has said.
// Unknown outcomes are counted, so each of those is noted.
func (b *Batch) noteHealth(changes []*Change) {
	last := map[string]Health{}
	for _, c := range changes {
		if c.Health != last[c.Health.Name] || c.Health.State == EffectUnknown {
			b.health(c.ID, c.Health)
		}
		last[c.Health.Name] = c.Health
	}
}

// FaultOutput gives a record that is done with this output an error, which such
// a record otherwise never has.
func (s *Store) FaultOutput(ctx context.Context, id ID, output []byte, why string) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.effects SET error = $2::text WHERE id = $1::uuid AND state = 'done'
			AND coalesce(output, '') = coalesce($3::bytea, '')`, id.arg(), text.Clip(why, MaxError), output)
	})
}
