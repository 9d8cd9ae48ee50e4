package store

import (
	"time"

	"github.com/jackc/pgx/v5"
)

// EffectRecord is a row of effects.
type EffectRecord struct {
	Record
	Name, Label       string
	Attempt           int
	Undoes, Resembles ID
	ResemblesKey      string
	Approved          bool
	Unreadable        bool // it is done, and a worker could not decode its output
	UpdatedAt         time.Time
	Input, Output     []byte
}

// openEffects finds, without reading the whole ledger, the calls in flight and
// the records that need a decision.
const openEffects = `SELECT id FROM {schema}.effects WHERE state IN ('calling', 'unknown', 'held')
	UNION ALL SELECT e.id FROM {schema}.pending v, LATERAL (SELECT id FROM {schema}.effects e
		WHERE e.id = ANY (ARRAY(SELECT id FROM {schema}.effects WHERE key = v.key AND scope = v.scope
				UNION ALL SELECT effect FROM {schema}.effect_callers WHERE task = v.id))
			AND undoes IS NOT NULL AND state || '' = 'rejected' OFFSET 0) e
	WHERE v.abandoning`

// Effects is the ledger. Its locks start with the keys of the tasks that may be
// waiting, so that a task is parked either before an effect is settled, and is
// woken, or after, and sees it.
var Effects = &View[*EffectRecord]{
	from: `SELECT *, created_at AS since_at, attempt || '.' || shown_state AS version,
			CASE WHEN state = 'calling' THEN deadline ELSE updated_at END AS changed_at,
			CASE WHEN shown_state = 'unknown' THEN 'effect_unknown' WHEN state = 'held' THEN 'look_alike'
				WHEN state = 'rejected' AND undoes IS NOT NULL THEN 'undo_failed' ELSE '' END AS shown_reason
		FROM (SELECT *, CASE WHEN state = 'calling' AND deadline < now() THEN 'unknown' ELSE state END AS shown_state
			FROM {schema}.effects) e`,
	hasKey: `key = ?::text`,
	columns: `name, label, attempt, undoes, resembles, coalesce((SELECT key FROM {schema}.effects WHERE id = v.resembles), ''),
		approved, state = 'done' AND error <> '', updated_at`,
	bodies: [2]string{"input", "output"},
	scan: func(rows pgx.Rows) (*EffectRecord, error) {
		e := new(EffectRecord)
		return e, rows.Scan(e.targets(&e.Name, &e.Label, &e.Attempt, &e.Undoes, &e.Resembles, &e.ResemblesKey,
			&e.Approved, &e.Unreadable, &e.UpdatedAt, &e.Input, &e.Output)...)
	},
	locks: []string{
		`SELECT FROM {schema}.keys WHERE id = ANY (` + tasksOfEffects + `) ORDER BY id FOR UPDATE`,
		`SELECT FROM {schema}.pending WHERE id = ANY (` + tasksOfEffects + `) ORDER BY id FOR UPDATE`,
		`SELECT FROM {schema}.effects WHERE id = ANY ($1::uuid[]) ORDER BY id FOR UPDATE`,
	},
}

// effectChanged fails the compare-and-set of a worker that read the record before.
const effectChanged = `token = gen_random_uuid(), updated_at = clock_timestamp()`

// Settlement is an operator's decision on effects.
type Settlement struct {
	To      EffectState
	Output  []byte
	Error   string
	Approve bool
}

// SettleEffects changes locked effects, and makes due the tasks that wait for them.
func (b *Batch) SettleEffects(ids []ID, s Settlement) {
	b.queue(`UPDATE {schema}.effects SET state = $2::text, output = $3::bytea, error = $4::text, approved = approved OR $5::boolean,
		`+effectChanged+` WHERE id = ANY ($1::uuid[])`, idArgs(ids), string(s.To), s.Output, s.Error, s.Approve)
	b.queue(`UPDATE {schema}.pending SET `+afresh+`, due_at = now() WHERE id = ANY (`+tasksOfEffects+`)
		AND state IN ('held', 'retrying') AND reason IN ('effect_unknown', 'effect_partial', 'look_alike', 'undo_failed', 'misread')`, idArgs(ids))
}
