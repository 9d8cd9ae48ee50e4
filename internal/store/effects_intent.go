package store

import (
	"context"
	"database/sql/driver"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// Intent is the next call of an effect.
type Intent struct {
	// Record is the effect as it was read, with the caller's consumer and hop.
	Record *Effect
	// Token is the caller's own, by which it can find an intent whose commit
	// went unanswered.
	Token   ID
	Timeout time.Duration
	// Lease, if set, must still be held, and is renewed.
	Lease Lease
	// Unread is set if the caller has not read the ledger. The intent is then written
	// only if there is no record, the effect is not paused, and none of the task's is open.
	Unread bool
	// ForeignTask is as in EffectQuery.
	ForeignTask ID

	// Resembles is the call of which this one is a look-alike, and Hold holds it for that.
	Resembles ID
	Hold      bool
	// Likeness, if set, makes this call count as a look-alike for Window.
	Likeness ID
	Window   time.Duration
	// Guard, if set, is shown the calls that did or may have done something: the
	// newest GuardLimit for Likeness, and for each of FormerLikenesses. It returns
	// the one that this call resembles, and whether to hold this call for it.
	Guard            func(earlier []*Effect) (resembles ID, hold bool)
	GuardLimit       int
	FormerLikenesses []ID

	// State is the answer. It is empty if the record has changed since it was read.
	State EffectState
	// Deadline is the time by which the call must have ended.
	Deadline time.Time
}

// stopwatch ties deadlines on Postgres's clock to this process's. pgx asks for a
// parameter's value once it has a connection and before it sends the statement. So a
// local deadline leaves out the wait for the pool, and is still never later than the
// recorded one.
type stopwatch struct{ started time.Time }

// Value starts the stopwatch. It is one microsecond, which makes up for rounding.
func (s *stopwatch) Value() (driver.Value, error) {
	s.started = time.Now()
	return int64(1), nil
}

// deadlineIn is the time some microseconds from now, by the stopwatch in $1.
func deadlineIn(microseconds string) string {
	return `clock_timestamp() + (` + microseconds + ` + $1::bigint) * interval '1 microsecond'`
}

// Intend commits intents or holds for distinct records, and fills in the answers.
// None of them may have a Guard.
func (s *Store) Intend(ctx context.Context, lease time.Duration, intents []*Intent) error {
	return s.doShared(ctx, len(intents), func(b *Batch) { b.intend(lease, intents) })
}

// IntendGuarded takes a lock, so that of two calls that arrive together the
// second sees the first.
func (s *Store) IntendGuarded(ctx context.Context, lease time.Duration, in *Intent) error {
	var earlier []*Effect
	b := s.own(lease)
	b.lock(in.Likeness.String())
	for _, likeness := range append([]ID{in.Likeness}, in.FormerLikenesses...) {
		b.effects(&earlier, `likeness = $1::uuid AND guard_until > now() AND id <> $2::uuid
			AND state || '' IN ('calling', 'unknown', 'done', 'undoing') ORDER BY guard_until DESC LIMIT $3::int`,
			likeness.arg(), in.Record.ID.arg(), in.GuardLimit)
	}
	tx, err := s.Begin(ctx, b)
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	in.Resembles, in.Hold = in.Guard(earlier)
	b = s.NewBatch()
	b.intend(lease, []*Intent{in})
	return tx.Commit(ctx, b)
}

func (in *Intent) wanted() EffectState {
	if in.Hold {
		return EffectHeld
	}
	return EffectCalling
}

// insideArg is Record.Inside as text, since an array of arrays must be a rectangle.
func (in *Intent) insideArg() string {
	ids := make([]string, len(in.Record.Inside))
	for i, id := range in.Record.Inside {
		ids[i] = id.String()
	}
	return "{" + strings.Join(ids, ",") + "}"
}

var putIntents = newBulk(2, `id uuid, name text, scope text, key text, label text, undoes uuid, consumer text, hop text, state text,
	attempt int, token uuid, undoable boolean, fingerprint bytea, input bytea, timeout bigint, likeness uuid, guard_for bigint,
	resembles uuid, inside text, replaces uuid, unread boolean`, `
	WITH r AS NOT MATERIALIZED (SELECT * FROM {rows})
	INSERT INTO {schema}.effects AS e (id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable,
		fingerprint, input, error, first_sent_at, deadline, likeness, guard_until, resembles, inside)
	SELECT id, name, scope, key, label, undoes, consumer, hop, state, attempt + (state = 'calling')::int, token, undoable,
		fingerprint, input, '', CASE WHEN state = 'calling' THEN clock_timestamp() END, `+deadlineIn("timeout")+`, likeness,
		CASE WHEN likeness IS NOT NULL THEN clock_timestamp() + guard_for * interval '1 microsecond' END, resembles, nullif(inside::uuid[], '{}')
	FROM r WHERE NOT unread OR NOT EXISTS (SELECT FROM {schema}.pauses WHERE name = r.name AND until IS NOT NULL OFFSET 0)
		AND NOT EXISTS (SELECT FROM {schema}.effects WHERE `+ofEachTask+` AND `+isOpen+` OFFSET 0)
	ON CONFLICT (id) DO UPDATE SET consumer = excluded.consumer, hop = excluded.hop, state = excluded.state,
		attempt = excluded.attempt, token = excluded.token, undoable = excluded.undoable, updated_at = clock_timestamp(),
		first_sent_at = coalesce(e.first_sent_at, excluded.first_sent_at), deadline = greatest(e.deadline, excluded.deadline),
		likeness = excluded.likeness, guard_until = excluded.guard_until, resembles = excluded.resembles, inside = excluded.inside
	WHERE e.token = (SELECT replaces FROM r WHERE r.id = e.id)
	RETURNING id`)

func (b *Batch) intend(lease time.Duration, intents []*Intent) {
	b.store.Records.add(len(intents))
	b.fenceIntents(lease, intents...)
	watch := new(stopwatch)
	q := b.queue(putIntents.of(len(intents)), watch,
		column(intents, func(in *Intent) pgtype.UUID { return in.Record.ID.arg() }),
		column(intents, func(in *Intent) string { return in.Record.Name }),
		column(intents, func(in *Intent) string { return in.Record.Scope }),
		column(intents, func(in *Intent) string { return in.Record.Key }),
		column(intents, func(in *Intent) string { return in.Record.Label }),
		column(intents, func(in *Intent) pgtype.UUID { return in.Record.Undoes.arg() }),
		column(intents, func(in *Intent) string { return in.Record.Consumer }),
		column(intents, func(in *Intent) string { return in.Record.Hop }),
		column(intents, func(in *Intent) string { return string(in.wanted()) }),
		column(intents, func(in *Intent) int { return in.Record.Attempt }),
		column(intents, func(in *Intent) pgtype.UUID { return in.Token.arg() }),
		column(intents, func(in *Intent) bool { return in.Record.Undoable }),
		column(intents, func(in *Intent) []byte { return in.Record.Fingerprint }),
		column(intents, func(in *Intent) []byte { return in.Record.Input }),
		column(intents, func(in *Intent) int64 { return in.Timeout.Microseconds() }),
		column(intents, func(in *Intent) pgtype.UUID { return in.Likeness.arg() }),
		column(intents, func(in *Intent) int64 { return in.Window.Microseconds() }),
		column(intents, func(in *Intent) pgtype.UUID { return in.Resembles.arg() }),
		column(intents, (*Intent).insideArg),
		column(intents, func(in *Intent) pgtype.UUID { return in.Record.Token.arg() }),
		column(intents, func(in *Intent) bool { return in.Unread }))
	returnedIDs(q, func(written map[ID]bool) {
		for _, in := range intents {
			in.State, in.Deadline = "", watch.started.Add(in.Timeout)
			if written[in.Record.ID] {
				in.State = in.wanted()
			}
		}
	})
	for _, in := range intents {
		b.noteForeignCall(in.ForeignTask, in.Record.ID, in.Token)
	}
}

// noteForeignCall makes a task, if one is given, the caller of the attempt that
// was written with token.
func (b *Batch) noteForeignCall(task, effect, token ID) {
	if task.IsZero() {
		return
	}
	b.queue(`INSERT INTO {schema}.effect_callers (task, effect, attempt)
		SELECT $1::uuid, id, attempt FROM {schema}.effects WHERE id = $2::uuid AND token = $3::uuid
		ON CONFLICT (task, effect) DO UPDATE SET attempt = excluded.attempt`, task.arg(), effect.arg(), token.arg())
}

// fenceIntents fences each lease once, since a task's parallel calls share one.
func (b *Batch) fenceIntents(length time.Duration, intents ...*Intent) {
	leases := map[Lease]bool{}
	for _, in := range intents {
		if !in.Lease.ID.IsZero() {
			leases[in.Lease] = true
		}
	}
	if len(leases) > 0 {
		b.fence(length, slices.Collect(maps.Keys(leases))...)
	}
}

// Postpone moves the deadline of a committed intent, whose call has not begun,
// to length from now. The new token fails whoever acts on the old deadline. The
// result is zero if someone has done so already.
func (s *Store) Postpone(ctx context.Context, lease time.Duration, in *Intent, token ID, length time.Duration) (deadline time.Time, err error) {
	watch, moved := new(stopwatch), false
	err = s.do(ctx, func(b *Batch) {
		b.fenceIntents(lease, in)
		b.queue(`UPDATE {schema}.effects SET token = $4::uuid, deadline = greatest(deadline, `+deadlineIn("$5::bigint")+`)
			WHERE id = $2::uuid AND token = $3::uuid`, watch, in.Record.ID.arg(), in.Token.arg(), token.arg(), length.Microseconds()).
			Exec(affected(&moved))
	})
	if err != nil || !moved {
		return time.Time{}, err
	}
	return watch.started.Add(length), nil
}
