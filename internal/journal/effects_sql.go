package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// EffectState is what the ledger knows of a call.
type EffectState string

// The states of an effect. One with no record yet has the empty state.
const (
	EffectCalling  EffectState = "calling"  // the intent is committed; unknown, if its caller is gone
	EffectUnknown  EffectState = "unknown"  // it may or may not have happened
	EffectDone     EffectState = "done"     // the output is replayed
	EffectFailed   EffectState = "failed"   // nothing was done, and it may be called again
	EffectRejected EffectState = "rejected" // nothing was done, and the error is replayed
	EffectHeld     EffectState = "held"     // a look-alike that waits for approval
	EffectUndoing  EffectState = "undoing"  // its undo has a record of its own
	EffectUndone   EffectState = "undone"
)

// Effect is a record of the ledger.
type Effect struct {
	ID                      pg.ID
	Name, Scope, Key, Label string
	Undoes                  pg.ID
	Consumer, Hop           string
	State                   EffectState
	Attempt                 int
	Token                   pg.ID // zero if there is no record
	Undoable                bool
	Fingerprint             []byte
	Input, Output           []byte
	Error                   string
	Resembles               pg.ID
	Approved                bool
	// Inside is the memos and effects from within which it was called.
	Inside []pg.ID

	// Ages by Postgres's clock, when the record was read.
	SinceFirstSent, SinceDeadline time.Duration
}

// effectColumns is all but the output.
const effectColumns = `id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable, fingerprint, input,
	error, resembles, approved, inside, coalesce(clock_timestamp() - first_sent_at, '0'), coalesce(clock_timestamp() - deadline, '0')`

func (e *Effect) fields() []any {
	return []any{&e.ID, &e.Name, &e.Scope, &e.Key, &e.Label, &e.Undoes, &e.Consumer, &e.Hop, &e.State, &e.Attempt, &e.Token,
		&e.Undoable, &e.Fingerprint, &e.Input, &e.Error, &e.Resembles, &e.Approved, &e.Inside, &e.SinceFirstSent, &e.SinceDeadline}
}

// ReadEffects reads the records that meet a condition.
func ReadEffects(b *pg.Batch, into *[]*Effect, condition string, args ...any) {
	pg.Each(b.Queue(`SELECT `+effectColumns+`, output FROM {schema}.journal_effects WHERE `+condition, args...), func(rows pgx.Rows) error {
		e := new(Effect)
		*into = append(*into, e)
		return rows.Scan(append(e.fields(), &e.Output)...)
	})
}

// EffectQuery asks for what a caller needs to decide on an effect.
type EffectQuery struct {
	// Want is the record as the caller would first write it.
	Want *Effect
	// FormerIDs are the ids that the record has under the effect's former names.
	FormerIDs []pg.ID
	// ForeignTask, if set, is a task that uses the effect under another identity
	// than its own. It is noted, so that settling the effect wakes it.
	ForeignTask pg.ID
	// HistoryOf, if set, asks for the calls that Want's consumer has made for it.
	HistoryOf *semel.Identity
}

// Reading answers an EffectQuery.
type Reading struct {
	Record  *Effect // nil if there is none
	Breaker Breaker
	// Open is the open effects of the caller's task, this one included.
	Open    []*Effect
	History []*Effect
}

// ofTask finds the rows that a task last wrote under its own identity. The
// concatenations keep the planner on the index of keys.
const (
	ofTask = `key = $1::text AND scope = $2::text AND consumer || '' = $3::text AND hop = $4::text`
	// ofEachTask is the same for a row r of a bulk statement.
	ofEachTask = `key = r.key AND scope = r.scope AND consumer || '' = r.consumer AND hop = r.hop`
)

const isOpen = `state || '' IN ('calling', 'unknown', 'held')`

// ForeignCalls is the ids of the effects that a task last called under another identity.
func ForeignCalls(task string) string {
	return `ARRAY(SELECT effect FROM {schema}.journal_effect_callers c WHERE task = ` + task + `::uuid
		AND attempt = (SELECT attempt FROM {schema}.journal_effects WHERE id = c.effect))`
}

// calledByTask is ofTask together with the foreign calls of the task $5.
var calledByTask = `id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects WHERE ` + ofTask + `) || ` + ForeignCalls("$5") + `)`

// madeByTask is those of them that did or may have done something.
var madeByTask = calledByTask + ` AND undoes IS NULL AND state || '' IN ('calling', 'unknown', 'done')`

// readEffect reads a record, and what stands in its way.
func readEffect(ctx context.Context, db *pg.DB, q EffectQuery) (r Reading, err error) {
	var found []*Effect
	e := q.Want
	err = db.Do(ctx, func(b *pg.Batch) {
		for _, id := range append([]pg.ID{e.ID}, q.FormerIDs...) {
			ReadEffects(b, &found, `id = $1::uuid`, id.Arg())
			if !q.ForeignTask.IsZero() {
				b.Queue(`INSERT INTO {schema}.journal_effect_callers (task, effect)
					SELECT $1::uuid, id FROM {schema}.journal_effects WHERE id = $2::uuid FOR KEY SHARE ON CONFLICT DO NOTHING`, q.ForeignTask.Arg(), id.Arg())
			}
		}
		ReadEffects(b, &r.Open, ofTask+` AND `+isOpen, e.Key, e.Scope, e.Consumer, e.Hop)
		readBreaker(b, e.Name, &r.Breaker)
		if q.HistoryOf != nil {
			readHistory(b, &r.History, e.Consumer, *q.HistoryOf)
		}
	})
	if len(found) > 0 {
		r.Record = found[0]
	}
	return r, err
}

func readHistory(b *pg.Batch, into *[]*Effect, consumer string, id semel.Identity) {
	ReadEffects(b, into, madeByTask+` ORDER BY created_at`, id.Key, id.Scope, consumer, id.Hop, schema.TaskID(consumer, id).Arg())
}

// effectsOfTask returns the records that a consumer last called for a key, in every
// hop or only in id's, and the foreign calls of that task. The newest is first.
func effectsOfTask(ctx context.Context, db *pg.DB, consumer string, id semel.Identity, everyHop bool) (records []*Effect, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		ReadEffects(b, &records, `id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects
				WHERE key = $1::text AND scope = $2::text AND consumer || '' = $3::text AND (hop = $4::text OR $6::boolean))
			|| `+ForeignCalls("$5")+`) ORDER BY updated_at DESC`, id.Key, id.Scope, consumer, id.Hop, schema.TaskID(consumer, id).Arg(), everyHop)
	})
	return records, err
}

// calledByAnother reports whether the task did not make an effect's last call, and another
// task has reached the effect or owns its key.
func calledByAnother(ctx context.Context, db *pg.DB, e *Effect, task pg.ID) (another bool, err error) {
	owner := schema.TaskID(e.Consumer, semel.Identity{Scope: e.Scope, Key: e.Key, Hop: e.Hop})
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT $1::uuid <> ALL (`+ForeignCalls("$2")+`) AND (EXISTS (SELECT FROM {schema}.task_pending WHERE id = $3::uuid)
			OR EXISTS (SELECT FROM {schema}.journal_effect_callers WHERE effect = $1::uuid AND task <> $2::uuid))`, e.ID.Arg(), task.Arg(), owner.Arg()).
			QueryRow(func(row pgx.Row) error { return row.Scan(&another) })
	})
	return another, err
}

var requireSettled = pg.NewBulk(`
	SELECT {schema}.fail('`+pg.CodeUnsettled+`') FROM {rows} WHERE
		EXISTS (SELECT FROM {schema}.journal_effects WHERE `+ofEachTask+` AND `+isOpen+` OFFSET 0) OR
		EXISTS (SELECT FROM {schema}.journal_effects WHERE id = ANY (`+ForeignCalls("r.task_id")+`) AND `+isOpen+` OFFSET 0)`,
	pg.UUID("task_id", func(h Holder) pg.ID { return h.Lease.ID }),
	pg.Text("consumer", func(h Holder) string { return h.Consumer }),
	pg.Text("scope", func(h Holder) string { return h.Identity.Scope }),
	pg.Text("key", func(h Holder) string { return h.Identity.Key }),
	pg.Text("hop", func(h Holder) string { return h.Identity.Hop }))

// RequireSettled fails the transaction with CodeUnsettled if one of the tasks has
// an open effect.
func RequireSettled(b *pg.Batch, tasks []Holder) {
	requireSettled.Queue(b, tasks)
}

var lockOpenEffect = `SELECT FROM {schema}.journal_effects WHERE ` + calledByTask + ` AND ` + isOpen + ` LIMIT 1 FOR SHARE`

// HasOpenEffect reports whether a task has an open effect, and keeps that so until tx ends.
func HasOpenEffect(ctx context.Context, db *pg.DB, tx *pg.Tx, consumer string, id semel.Identity) (open bool, err error) {
	b := db.ByIndex()
	b.Queue(lockOpenEffect, id.Key, id.Scope, consumer, id.Hop, schema.TaskID(consumer, id).Arg()).Exec(pg.Affected(&open))
	err = tx.Send(ctx, b)
	return open, err
}

// EffectUnchanged reports whether a record is still in e's state and attempt,
// and keeps it so until tx ends.
func EffectUnchanged(ctx context.Context, db *pg.DB, tx *pg.Tx, e *Effect) (unchanged bool, err error) {
	err = tx.Pgx().QueryRow(ctx, db.SQL(`SELECT coalesce((SELECT state = $2::text AND attempt = $3::int AND `+schema.IsSaidAbsent+` = $4::boolean FROM {schema}.journal_effects
		WHERE id = $1::uuid FOR SHARE), false)`), e.ID.Arg(), string(e.State), e.Attempt, e.saidAbsent()).Scan(&unchanged)
	return unchanged, err
}

// isOwnCallOfAWorker reports whether a worker's task made an effect's last call under its own identity.
func isOwnCallOfAWorker(ctx context.Context, db *pg.DB, e *Effect) (own bool, err error) {
	owner := schema.TaskID(e.Consumer, semel.Identity{Scope: e.Scope, Key: e.Key, Hop: e.Hop})
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT EXISTS (SELECT FROM {schema}.task_keys WHERE id = $1::uuid AND consumer || '' = ANY ((SELECT consumers FROM {schema}.task_roster)::text[]))
			AND NOT EXISTS (SELECT FROM {schema}.journal_effect_callers WHERE effect = $2::uuid AND attempt = $3::int)`, owner.Arg(), e.ID.Arg(), e.Attempt).
			QueryRow(func(row pgx.Row) error { return row.Scan(&own) })
	})
	return own, err
}
