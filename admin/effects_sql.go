package admin

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// openEffects finds, without reading the whole ledger, the calls in flight and
// the records that need a decision.
const openEffects = `SELECT id FROM {schema}.journal_effects WHERE state IN ('calling', 'unknown', 'held')
	UNION ALL SELECT effect FROM {schema}.journal_standing
	UNION ALL SELECT e.id FROM {schema}.task_pending v, LATERAL (SELECT id FROM {schema}.journal_effects e
		WHERE e.id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects WHERE key = v.key AND scope = v.scope
				UNION ALL SELECT effect FROM {schema}.journal_effect_callers WHERE task = v.id))
			AND undoes IS NOT NULL AND state || '' = 'rejected' OFFSET 0) e
	WHERE v.abandoning`

// effectsView is the outside calls. Its locks start with the keys of the tasks that may be
// waiting, so that a task is parked either before an effect is settled, and is
// woken, or after, and sees it.
var effectsView = &view[*Effect]{
	from: `SELECT *, created_at AS since_at, attempt || '.' || shown_state AS version,
			CASE WHEN state = 'calling' THEN deadline ELSE updated_at END AS changed_at,
			CASE WHEN shown_state = 'unknown' THEN 'effect_unknown' WHEN state = 'held' THEN 'look_alike'
				WHEN state = 'rejected' AND undoes IS NOT NULL THEN 'undo_failed'
				WHEN state = 'done' AND EXISTS (SELECT FROM {schema}.journal_standing WHERE effect = e.id OFFSET 0) THEN 'no_undo' ELSE '' END AS shown_reason
		FROM (SELECT *, CASE WHEN state = 'calling' AND deadline < now() THEN 'unknown'
			WHEN ` + journal.IsAbsentByNow + ` THEN 'failed' ELSE state END AS shown_state
			FROM {schema}.journal_effects) e`,
	hasKey: `key = ?::text`,
	columns: `id::text AS reference, name, label, attempt, coalesce(undoes::text, ''), coalesce(resembles::text, ''),
		coalesce((SELECT key FROM {schema}.journal_effects WHERE id = v.resembles), ''), approved, state = 'done' AND error <> '', updated_at, first_sent_at,
		` + schema.IsSaidAbsent + `, CASE WHEN shown_state = 'unknown' AND ` + journal.SettledAt + ` > now() THEN ` + journal.SettledAt + ` END, shape,
		shape IS NULL AND EXISTS (SELECT FROM {schema}.task_pending WHERE key = v.key AND scope = v.scope AND NOT aside AND envelope IS NOT NULL OFFSET 0)`,
	bodies: [2]string{"input", "output"},
	scan: func(rows pgx.Rows) (*Effect, error) {
		e := new(Effect)
		err := rows.Scan(&e.id, &e.Ref, &e.Consumer, &e.Scope, &e.Key, &e.Hop, &e.State, &e.Reason, &e.CreatedAt, &e.Error,
			&e.Reference, &e.Name, &e.Label, &e.Attempt, &e.Undoes, &e.Resembles,
			&e.ResemblesKey, &e.Approved, &e.unreadable, &e.UpdatedAt, pg.NullTime(&e.firstSentAt),
			&e.saidAbsent, pg.NullTime(&e.settlesAt), &e.shape, &e.undeclared, &e.Input, &e.Output)
		if e.saidAbsent {
			e.Error, e.AbsentAt = strings.TrimPrefix(e.Error, schema.SaidAbsent), e.settlesAt
		}
		e.Actions = allowed(e, effectRefusal, ResolveDone, ResolveAbsent, Approve, Reject, Acknowledge)
		return e, err
	},
	locks: []string{
		`SELECT FROM {schema}.task_keys WHERE id = ANY (` + journal.TasksOfEffects + `) ORDER BY id FOR UPDATE`,
		`SELECT FROM {schema}.task_pending WHERE id = ANY (` + journal.TasksOfEffects + `) ORDER BY id FOR UPDATE`,
		`SELECT FROM {schema}.journal_effects WHERE id = ANY ($1::uuid[]) ORDER BY id FOR UPDATE`,
	},
}

// effectChanged fails the compare-and-set of a worker that read the record before.
const effectChanged = `token = gen_random_uuid(), updated_at = clock_timestamp()`

// settlement is an operator's decision on effects.
type settlement struct {
	To      journal.EffectState
	Output  []byte
	Error   string
	Approve bool
}

// settleEffects changes locked effects, and makes due the tasks that wait for them.
func settleEffects(b *pg.Batch, ids []pg.ID, s settlement) {
	b.Queue(`UPDATE {schema}.journal_effects SET state = $2::text, output = $3::bytea, error = $4::text, approved = approved OR $5::boolean,
		`+effectChanged+` WHERE id = ANY ($1::uuid[])`, pg.IDArgs(ids), string(s.To), s.Output, s.Error, s.Approve)
	b.Queue(`UPDATE {schema}.task_pending SET `+schema.Afresh+`, due_at = now() WHERE id = ANY (`+journal.TasksOfEffects+`)
		AND state IN ('held', 'retrying') AND reason IN ('effect_unknown', 'effect_partial', 'look_alike', 'undo_failed', 'misread')`, pg.IDArgs(ids))
}

func acknowledge(b *pg.Batch, ids []pg.ID, _ []*Effect) {
	b.Queue(`DELETE FROM {schema}.journal_standing WHERE effect = ANY ($1::uuid[])`, pg.IDArgs(ids))
}

// readStandingCalls reads the calls with no Undo that a key's unfinished tasks, and those of its children, have made or may have.
func readStandingCalls(ctx context.Context, db *pg.DB, scope, key string) ([]StandingCall, error) {
	return pg.Collect[StandingCall](ctx, db, `WITH RECURSIVE family AS (SELECT $1::text AS key UNION SELECT a.child FROM family f,
			LATERAL (SELECT child FROM {schema}.journal_answers WHERE key = f.key AND scope = $2::text AND kind = 'child' OFFSET 0) a)
		SELECT e.id::text, v.key, e.name || ' (' || e.label || ')', e.state FROM family f,
			LATERAL (SELECT * FROM {schema}.task_pending WHERE key = f.key AND scope = $2::text AND NOT aside OFFSET 0) v,
			LATERAL (SELECT * FROM {schema}.journal_effects e WHERE `+effectOfTask+` AND `+mayStand+` OFFSET 0) e
		ORDER BY e.created_at`, key, scope)
}

// mayStand is true of an effect that did or may have done something, and cannot be undone.
const mayStand = `state || '' IN ('calling', 'unknown', 'done') AND ` + journal.HasNoUndo
