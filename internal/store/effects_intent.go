package store

import (
	"context"
	"database/sql/driver"
	"strconv"
	"time"
)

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
	// ForeignTask is as in EffectQuery.
	ForeignTask ID

	// HoldFor, if set, holds this call as a look-alike of that one.
	HoldFor ID
	// Likeness, if set, makes this call count as a look-alike for Window.
	Likeness ID
	Window   time.Duration
	// Guard, if set, is shown the calls that did or may have done something: the
	// newest GuardLimit for Likeness, and for each of FormerLikenesses. It returns
	// the one that this call resembles, and whether to hold this call for it.
	Guard            func(earlier []*Effect) (resembles ID, hold bool)
	GuardLimit       int
	FormerLikenesses []ID
}

// countdown is a timeout that becomes a deadline on Postgres's clock, and on this
// process's clock too. pgx asks for a parameter's value once it has a connection
// and before it sends the statement. So the local deadline leaves out the wait for
// the pool, and is still never later than the recorded one.
type countdown struct {
	length   time.Duration
	deadline time.Time
}

// Value starts the countdown, and gives its length as an interval.
func (c *countdown) Value() (driver.Value, error) {
	c.deadline = time.Now().Add(c.length)
	return strconv.FormatInt(c.length.Microseconds()+1, 10) + " microseconds", nil
}

// Intend commits an intent, or a hold. It returns the new state, which is empty
// if the record has changed since it was read, and the time by which the call
// must have ended.
func (s *Store) Intend(ctx context.Context, in Intent) (state EffectState, deadline time.Time, err error) {
	w := &intentWrite{Intent: in, state: EffectCalling, resembles: in.Record.Resembles}
	switch {
	case !in.HoldFor.IsZero():
		w.state, w.resembles = EffectHeld, in.HoldFor
		err = s.do(ctx, w.queue)
	case in.Guard == nil:
		err = s.do(ctx, w.queue)
	default:
		err = s.intendGuarded(ctx, w)
	}
	if err != nil || !w.written {
		return "", time.Time{}, err
	}
	return w.state, w.timeout.deadline, nil
}

// intendGuarded takes a lock, so that of two calls that arrive together the
// second sees the first.
func (s *Store) intendGuarded(ctx context.Context, w *intentWrite) error {
	var earlier []*Effect
	b := s.own(w.LeaseLength)
	b.lock(w.Likeness.String())
	for _, likeness := range append([]ID{w.Likeness}, w.FormerLikenesses...) {
		b.effects(&earlier, `likeness = $1::uuid AND guard_until > now() AND id <> $2::uuid
			AND state || '' IN ('calling', 'unknown', 'done', 'undoing') ORDER BY guard_until DESC LIMIT $3::int`,
			likeness.arg(), w.Record.ID.arg(), w.GuardLimit)
	}
	tx, err := s.Begin(ctx, b)
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	resembles, hold := w.Guard(earlier)
	w.resembles = resembles
	if hold {
		w.state = EffectHeld
	}
	b = s.NewBatch()
	w.queue(b)
	return tx.Commit(ctx, b)
}

// intentWrite is an intent on its way into the ledger.
type intentWrite struct {
	Intent
	state     EffectState
	resembles ID
	timeout   *countdown
	written   bool
}

func (w *intentWrite) queue(b *Batch) {
	if !w.Lease.ID.IsZero() {
		b.fence(w.Lease, w.LeaseLength)
	}
	w.timeout = b.intend(w.Intent, w.state, w.resembles, &w.written)
}

func (b *Batch) intend(in Intent, state EffectState, resembles ID, written *bool) *countdown {
	e, attempt, timeout := in.Record, in.Record.Attempt, &countdown{length: in.Timeout}
	if state == EffectCalling {
		attempt++
	}
	b.queue(`INSERT INTO {schema}.effects AS e (id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable,
			fingerprint, input, error, first_sent_at, deadline, likeness, guard_until, resembles, inside)
		VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::uuid, $7::text, $8::text, $9::text, $10::int, $11::uuid, $12::boolean,
			$13::bytea, $14::bytea, '', CASE WHEN $9::text = 'calling' THEN clock_timestamp() END, clock_timestamp() + $15::text::interval,
			$16::uuid, CASE WHEN $16::uuid IS NOT NULL THEN clock_timestamp() + $17::interval END, $18::uuid, nullif($20::uuid[], '{}'))
		ON CONFLICT (id) DO UPDATE SET consumer = excluded.consumer, hop = excluded.hop, state = excluded.state,
			attempt = excluded.attempt, token = excluded.token, undoable = excluded.undoable, updated_at = clock_timestamp(),
			first_sent_at = coalesce(e.first_sent_at, excluded.first_sent_at), deadline = greatest(e.deadline, excluded.deadline),
			likeness = excluded.likeness, guard_until = excluded.guard_until, resembles = excluded.resembles, inside = excluded.inside
		WHERE e.token = $19::uuid`,
		e.ID.arg(), e.Name, e.Scope, e.Key, e.Label, e.Undoes.arg(), e.Consumer, e.Hop, string(state), attempt, in.Token.arg(), e.Undoable,
		e.Fingerprint, e.Input, timeout, in.Likeness.arg(), in.Window, resembles.arg(), e.Token.arg(), idArgs(e.Inside)).
		Exec(affected(written))
	if !in.ForeignTask.IsZero() {
		b.queue(`INSERT INTO {schema}.effect_callers (task, effect, attempt)
			SELECT $1::uuid, id, attempt FROM {schema}.effects WHERE id = $2::uuid AND token = $3::uuid
			ON CONFLICT (task, effect) DO UPDATE SET attempt = excluded.attempt`, in.ForeignTask.arg(), e.ID.arg(), in.Token.arg())
	}
	return timeout
}

// Postpone moves the deadline of a committed intent, whose call has not begun,
// to length from now. The new token fails whoever acts on the old deadline. The
// result is zero if someone has done so already.
func (s *Store) Postpone(ctx context.Context, in Intent, token ID, length time.Duration) (deadline time.Time, err error) {
	timeout, moved := countdown{length: length}, false
	err = s.do(ctx, func(b *Batch) {
		if !in.Lease.ID.IsZero() {
			b.fence(in.Lease, in.LeaseLength)
		}
		b.queue(`UPDATE {schema}.effects SET token = $3::uuid, deadline = greatest(deadline, clock_timestamp() + $4::text::interval)
			WHERE id = $1::uuid AND token = $2::uuid`, in.Record.ID.arg(), in.Token.arg(), token.arg(), &timeout).Exec(affected(&moved))
	})
	if err != nil || !moved {
		return time.Time{}, err
	}
	return timeout.deadline, nil
}
