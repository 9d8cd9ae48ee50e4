package journal

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Change is a compare-and-set on a record.
type Change struct {
	ID pg.ID
	// The record must have this token. Or, for what a call itself reports,
	// this attempt and one of the states From: others may have marked it
	// unknown meanwhile, which is no reason to lose the answer.
	Token   pg.ID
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

	nextToken pg.ID
}

// heldForEffect is true of the rows of pending that may be held for the effect $1.
const heldForEffect = `id = ANY (` + TasksOfEffects + `) AND state = 'held' AND reason IN ('effect_unknown', 'effect_partial')`

// TasksOfEffects is the tasks, in any consumer and hop, that have the key of one
// of the effects in $1 or have used one under another key.
const TasksOfEffects = `ARRAY(SELECT p.id FROM {schema}.journal_effects e, LATERAL (
		SELECT id FROM {schema}.task_pending WHERE key = e.key AND scope = e.scope AND NOT aside OFFSET 0) p WHERE e.id = ANY ($1::uuid[])
	UNION ALL SELECT task FROM {schema}.journal_effect_callers WHERE effect = ANY ($1::uuid[]))`

var changeEffects = pg.NewBulk(`
	UPDATE {schema}.journal_effects e SET state = r.state, output = coalesce(r.output, e.output), error = r.error,
		token = r.next_token, updated_at = clock_timestamp()
	FROM {rows} WHERE e.id = ANY (ARRAY[r.id]) AND (e.token = r.token AND (r.state <> 'failed' OR e.state <> 'held')
		OR e.attempt = r.attempt AND e.state = ANY (string_to_array(r.states, ' ')))
	RETURNING e.id`,
	pg.UUID("id", func(c *Change) pg.ID { return c.ID }),
	pg.UUID("token", func(c *Change) pg.ID { return c.Token }),
	pg.Int("attempt", func(c *Change) int { return c.Attempt }),
	pg.Text("states", func(c *Change) string { return strings.Join(c.From, " ") }),
	pg.Text("state", func(c *Change) string { return string(c.To) }),
	pg.Bytes("output", func(c *Change) []byte { return c.Output }),
	pg.Text("error", func(c *Change) string { return text.Clip(redact.Text(c.Error), schema.MaxError) }),
	pg.UUID("next_token", func(c *Change) pg.ID { return c.nextToken }))

// ApplyChanges applies changes to distinct records, and sets their Changed.
func ApplyChanges(ctx context.Context, db *pg.DB, changes []*Change) error {
	return db.DoShared(ctx, len(changes), func(b *pg.Batch) { queueChanges(b, changes) })
}

// queueChanges loses no wake-up. A task that is being parked holds the record, through
// EffectUnchanged. So either it sees the change, or the change waits for its
// commit and the wake-up, a later statement, sees its row.
func queueChanges(b *pg.Batch, changes []*Change) {
	if len(changes) == 0 {
		return
	}
	var waking []*Change
	for _, c := range changes {
		c.nextToken = pg.NewToken()
		if c.Wake {
			waking = append(waking, c)
		}
	}
	if len(waking) > 0 { // Everyone locks tasks before effects.
		b.Queue(`SELECT FROM {schema}.task_pending WHERE `+heldForEffect+` ORDER BY id FOR UPDATE`, pg.ColumnOf(waking, func(c *Change) pgtype.UUID { return c.ID.Arg() }))
	}
	pg.ReturnedIDs(changeEffects.Queue(b, changes), func(changed map[pg.ID]bool) {
		for _, c := range changes {
			c.Changed = changed[c.ID]
		}
	})
	for _, c := range waking {
		b.Queue(`UPDATE {schema}.task_pending SET state = 'retrying', due_at = now(), updated_at = now() WHERE `+heldForEffect+`
			AND EXISTS (SELECT FROM {schema}.journal_effects WHERE id = ANY ($1::uuid[]) AND token = $2::uuid)`, pg.IDArgs([]pg.ID{c.ID}), c.nextToken.Arg())
	}
	noteHealth(b, changes)
}

// codeCallDisturbed is the SQLSTATE with which requireSuccesses fails.
const codeCallDisturbed = "SM005"

var putSuccesses = pg.NewBulk(`
	WITH changed AS (UPDATE {schema}.journal_effects e SET state = 'done', output = coalesce(r.output, e.output), error = '',
			token = r.next_token, updated_at = clock_timestamp()
		FROM {rows} WHERE e.id = ANY (ARRAY[r.id]) AND e.attempt = r.attempt AND e.state || '' = 'calling' RETURNING true)
	SELECT CASE WHEN count(*) = $1::int THEN true ELSE {schema}.fail('`+codeCallDisturbed+`') END FROM changed`,
	pg.UUID("id", func(c *Change) pg.ID { return c.ID }),
	pg.Int("attempt", func(c *Change) int { return c.Attempt }),
	pg.Bytes("output", func(c *Change) []byte { return c.Output }),
	pg.UUID("next_token", func(*Change) pg.ID { return pg.NewToken() }))

// requireSuccesses records that calls are done. It fails the transaction if anyone has
// changed one of their records since its intent.
func requireSuccesses(b *pg.Batch, successes []*Change) {
	if len(successes) > 0 {
		putSuccesses.Queue(b, successes, len(successes))
		noteHealth(b, successes)
	}
}

// noteHealth passes over a call that says what the last call of its effect has said.
// Unknown outcomes are counted, so each of those is noted.
func noteHealth(b *pg.Batch, changes []*Change) {
	last := map[string]Health{}
	for _, c := range changes {
		if c.Health != last[c.Health.Name] || c.Health.State == EffectUnknown {
			noteCall(b, c.ID, c.Health)
		}
		last[c.Health.Name] = c.Health
	}
}

// faultOutput gives a record that is done with this output an error, which such
// a record otherwise never has.
func faultOutput(ctx context.Context, db *pg.DB, id pg.ID, output []byte, why string) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.journal_effects SET error = $2::text WHERE id = $1::uuid AND state = 'done'
			AND coalesce(output, '') = coalesce($3::bytea, '')`, id.Arg(), text.Clip(why, schema.MaxError), output)
	})
}
