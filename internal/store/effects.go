package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/text"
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
	ID                      ID
	Name, Scope, Key, Label string
	Undoes                  ID
	Consumer, Hop           string
	State                   EffectState
	Attempt                 int
	Token                   ID // zero if there is no record
	Undoable                bool
	Fingerprint             []byte
	Input, Output           []byte
	Error                   string
	Resembles               ID
	Approved                bool

	// Ages by Postgres's clock, when the record was read.
	SinceFirstSent, SinceDeadline time.Duration
}

const effectColumns = `id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable, fingerprint, input, output,
	error, resembles, approved, coalesce(clock_timestamp() - first_sent_at, '0'), coalesce(clock_timestamp() - deadline, '0')`

func (b *Batch) effects(into *[]*Effect, condition string, args ...any) {
	each(b.queue(`SELECT `+effectColumns+` FROM {schema}.effects WHERE `+condition, args...), func(rows pgx.Rows) error {
		e := new(Effect)
		*into = append(*into, e)
		return rows.Scan(&e.ID, &e.Name, &e.Scope, &e.Key, &e.Label, &e.Undoes, &e.Consumer, &e.Hop, &e.State, &e.Attempt, &e.Token,
			&e.Undoable, &e.Fingerprint, &e.Input, &e.Output, &e.Error, &e.Resembles, &e.Approved, &e.SinceFirstSent, &e.SinceDeadline)
	})
}

// Reading is what a caller needs to decide on an effect.
type Reading struct {
	Record *Effect // nil if there is none
	Pause  Pause
	// Open is the open effects of the caller's task, this one included.
	Open []*Effect
}

// openOfTask finds a task's open effects. The concatenations keep the planner
// on the index of keys.
const openOfTask = `key = $1::text AND scope = $2::text AND consumer || '' = $3::text AND hop = $4::text
	AND state || '' IN ('calling', 'unknown', 'held')`

// ReadEffect reads the record with e's id, on behalf of e's consumer and hop.
func (s *Store) ReadEffect(ctx context.Context, e *Effect) (r Reading, err error) {
	var found []*Effect
	err = s.do(ctx, func(b *Batch) {
		b.effects(&found, `id = $1::uuid`, e.ID.arg())
		b.effects(&r.Open, openOfTask, e.Key, e.Scope, e.Consumer, e.Hop)
		b.pause(e.Name, &r.Pause)
	})
	if len(found) > 0 {
		r.Record = found[0]
	}
	return r, err
}

// Effects returns the records that a consumer last called for a key, newest
// first.
func (s *Store) Effects(ctx context.Context, consumer, scope, key string) (records []*Effect, err error) {
	err = s.do(ctx, func(b *Batch) {
		b.effects(&records, `key = $1::text AND scope = $2::text AND consumer || '' = $3::text
			ORDER BY updated_at DESC`, key, scope, consumer)
	})
	return records, err
}

// RequireSettled fails the transaction with CodeUnsettled if the task has an
// open effect.
func (b *Batch) RequireSettled(consumer, scope, key, hop string) {
	b.queue(`SELECT {schema}.fail('`+CodeUnsettled+`') FROM {schema}.effects WHERE `+openOfTask, key, scope, consumer, hop)
}

// EffectUnchanged reports whether a record is still in e's state and attempt,
// and keeps it so until tx ends.
func (s *Store) EffectUnchanged(ctx context.Context, tx *Tx, e *Effect) (unchanged bool, err error) {
	err = tx.tx.QueryRow(ctx, s.SQL(`SELECT coalesce((SELECT state = $2::text AND attempt = $3::int FROM {schema}.effects
		WHERE id = $1::uuid FOR SHARE), false)`), e.ID.arg(), string(e.State), e.Attempt).Scan(&unchanged)
	return unchanged, err
}

// Intent is the next call of an effect.
type Intent struct {
	// Record is the effect as it was read, with the caller's consumer and hop.
	Record *Effect
	// Token is the caller's own, by which it can find an intent whose commit
	// went unanswered.
	Token   ID
	Timeout time.Duration
	// Lease, if set, must still be held, and is renewed for LeaseLength.
	Lease       Lease
	LeaseLength time.Duration

	// Likeness, if set, makes this call count as a look-alike for Window.
	Likeness ID
	Window   time.Duration
	// Guard, if set, is shown the calls with the same likeness that did or may
	// have done something. It returns the one that this call resembles, and
	// whether to hold this call for it.
	Guard func(earlier []*Effect) (resembles ID, hold bool)
}

// Intend commits an intent, or the hold that its guard asks for. It returns the
// new state, which is empty if the record has changed since it was read.
func (s *Store) Intend(ctx context.Context, in Intent) (EffectState, error) {
	var written bool
	state, resembles := EffectCalling, in.Record.Resembles
	write := func(b *Batch) {
		if !in.Lease.ID.IsZero() {
			b.fence(in.Lease, in.LeaseLength)
		}
		b.intend(in, state, resembles, &written)
	}
	var err error
	if in.Guard == nil {
		err = s.do(ctx, write)
	} else {
		// Under the lock, of two calls that arrive together the second sees the first.
		var earlier []*Effect
		b := s.own(in.LeaseLength)
		b.lock(in.Likeness.String())
		b.effects(&earlier, `likeness = $1::uuid AND guard_until > clock_timestamp() AND id <> $2::uuid
			AND state IN ('calling', 'unknown', 'done', 'undoing') ORDER BY guard_until DESC`, in.Likeness.arg(), in.Record.ID.arg())
		var tx *Tx
		if tx, err = s.Begin(ctx, b); err != nil {
			return "", err
		}
		defer tx.End(ctx)
		var hold bool
		if resembles, hold = in.Guard(earlier); hold {
			state = EffectHeld
		}
		b = s.NewBatch()
		write(b)
		err = tx.Commit(ctx, b)
	}
	if err != nil || !written {
		return "", err
	}
	return state, nil
}

func (b *Batch) intend(in Intent, state EffectState, resembles ID, written *bool) {
	e, attempt := in.Record, in.Record.Attempt
	if state == EffectCalling {
		attempt++
	}
	b.queue(`INSERT INTO {schema}.effects AS e (id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable,
			fingerprint, input, error, first_sent_at, deadline, likeness, guard_until, resembles)
		VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::uuid, $7::text, $8::text, $9::text, $10::int, $11::uuid, $12::boolean,
			$13::bytea, $14::bytea, '', CASE WHEN $9::text = 'calling' THEN clock_timestamp() END, clock_timestamp() + $15::interval,
			$16::uuid, CASE WHEN $16::uuid IS NOT NULL THEN clock_timestamp() + $17::interval END, $18::uuid)
		ON CONFLICT (id) DO UPDATE SET consumer = excluded.consumer, hop = excluded.hop, state = excluded.state,
			attempt = excluded.attempt, token = excluded.token, undoable = excluded.undoable, updated_at = clock_timestamp(),
			first_sent_at = coalesce(e.first_sent_at, excluded.first_sent_at), deadline = greatest(e.deadline, excluded.deadline),
			likeness = excluded.likeness, guard_until = excluded.guard_until, resembles = excluded.resembles
		WHERE e.token = $19::uuid`,
		e.ID.arg(), e.Name, e.Scope, e.Key, e.Label, e.Undoes.arg(), e.Consumer, e.Hop, string(state), attempt, in.Token.arg(), e.Undoable,
		e.Fingerprint, e.Input, in.Timeout, in.Likeness.arg(), in.Window, resembles.arg(), e.Token.arg()).Exec(affected(written))
}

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
}

// ChangeEffect applies c and reports whether the record was as expected. What
// the call says about the provider's health is recorded with it.
func (s *Store) ChangeEffect(ctx context.Context, c Change, health Health) (changed bool, err error) {
	err = s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.effects SET state = $5::text, output = coalesce($6::bytea, output), error = $7::text,
				token = $8::uuid, updated_at = clock_timestamp()
			WHERE id = $1::uuid AND (token = $2::uuid AND ($5::text <> 'failed' OR state <> 'held') OR attempt = $3::int AND state = ANY ($4::text[]))`,
			c.ID.arg(), c.Token.arg(), c.Attempt, c.From, string(c.To), c.Output, text.Clip(c.Error, MaxError), NewToken().arg()).
			Exec(affected(&changed))
		b.health(health)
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

// WakeHeld makes due the tasks of a key that are held for an unknown effect. It
// is a transaction of its own, after the effect's: a task that was being parked
// has by then committed, or has seen the change.
func (s *Store) WakeHeld(ctx context.Context, scope, key string) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`UPDATE {schema}.pending SET state = 'retrying', due_at = now(), updated_at = now() WHERE id = ANY (ARRAY(
			SELECT id FROM {schema}.pending WHERE key = $1::text AND scope = $2::text AND state = 'held'
				AND reason IN ('effect_unknown', 'effect_partial') FOR UPDATE SKIP LOCKED))`, key, scope)
	})
}
