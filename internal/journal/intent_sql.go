package journal

import (
	"context"
	"database/sql/driver"
	"maps"
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Intent is the next call of an effect.
type Intent struct {
	// Record is the effect as it was read, with the caller's consumer and hop.
	Record *Effect
	// Token is the caller's own, by which it can find an intent whose commit
	// went unanswered.
	Token   pg.ID
	Timeout time.Duration
	// Lease, if set, must still be held, and is renewed.
	Lease schema.Lease
	// Unread is set if the caller has not read the ledger. The intent is then written
	// only if there is no record, the effect is not paused, and none of the task's is open.
	Unread bool
	// ForeignTask is as in EffectQuery.
	ForeignTask pg.ID

	// Resembles is the call of which this one is a look-alike, and Hold holds it for that.
	Resembles pg.ID
	Hold      bool
	// Likeness, if set, makes this call count as a look-alike for Window.
	Likeness pg.ID
	Window   time.Duration
	// Guard, if set, is shown the calls that did or may have done something: the
	// newest GuardLimit for Likeness, and for each of FormerLikenesses. It returns
	// the one that this call resembles, and whether to hold this call for it.
	Guard            func(earlier []*Effect) (resembles pg.ID, hold bool)
	GuardLimit       int
	FormerLikenesses []pg.ID
	// onlyOfItsKind has it written only if there is no call to show to Guard.
	onlyOfItsKind bool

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

// mayBeResembled is true of the calls, among those of one likeness, that a Guard is shown.
const mayBeResembled = `guard_until > now() AND state || '' IN ('calling', 'unknown', 'done', 'undoing')`

// lockLikenesses takes the lock of intendGuarded for each intent that has none to show to its Guard.
func lockLikenesses(b *pg.Batch, intents []*Intent) {
	var names []string
	for _, in := range intents {
		if in.onlyOfItsKind {
			names = append(names, in.Likeness.String())
		}
	}
	b.LockAll(names)
}

// intendGuarded takes a lock, so that of two calls that arrive together the
// second sees the first.
func intendGuarded(ctx context.Context, db *pg.DB, lease time.Duration, in *Intent) error {
	var earlier []*Effect
	b := db.OwnBatch(lease)
	b.Lock(in.Likeness.String())
	for _, likeness := range append([]pg.ID{in.Likeness}, in.FormerLikenesses...) {
		ReadEffects(b, &earlier, `likeness = $1::uuid AND id <> $2::uuid AND `+mayBeResembled+` ORDER BY guard_until DESC LIMIT $3::int`,
			likeness.Arg(), in.Record.ID.Arg(), in.GuardLimit)
	}
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return err
	}
	defer tx.End(ctx)
	in.Resembles, in.Hold = in.Guard(earlier)
	b = db.NewBatch()
	QueueIntents(b, lease, []*Intent{in})
	return tx.Commit(ctx, b)
}

func (in *Intent) wanted() EffectState {
	if in.Hold {
		return EffectHeld
	}
	return EffectCalling
}

var putIntents = pg.NewBulk(`
	WITH r AS NOT MATERIALIZED (SELECT * FROM {rows})
	INSERT INTO {schema}.journal_effects AS e (id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable,
		fingerprint, input, error, first_sent_at, deadline, likeness, guard_until, resembles, inside)
	SELECT id, name, scope, key, label, undoes, consumer, hop, state, attempt + (state = 'calling')::int, token, undoable,
		fingerprint, input, '', CASE WHEN state = 'calling' THEN clock_timestamp() END, `+deadlineIn("timeout")+`, likeness,
		CASE WHEN likeness IS NOT NULL THEN clock_timestamp() + guard_for * interval '1 microsecond' END, resembles, nullif(inside::uuid[], '{}')
	FROM r WHERE (NOT unread OR NOT EXISTS (SELECT FROM {schema}.journal_breakers WHERE name = r.name AND until IS NOT NULL OFFSET 0)
		AND NOT EXISTS (SELECT FROM {schema}.journal_effects WHERE `+ofEachTask+` AND `+isOpen+` OFFSET 0))
		AND (NOT only_of_kind OR NOT EXISTS (SELECT FROM {schema}.journal_effects WHERE likeness = r.likeness AND id <> r.id AND `+mayBeResembled+` OFFSET 0))
	ON CONFLICT (id) DO UPDATE SET consumer = excluded.consumer, hop = excluded.hop, state = excluded.state,
		attempt = excluded.attempt, token = excluded.token, undoable = excluded.undoable, updated_at = clock_timestamp(),
		first_sent_at = coalesce(e.first_sent_at, excluded.first_sent_at), deadline = greatest(e.deadline, excluded.deadline),
		likeness = excluded.likeness, guard_until = excluded.guard_until, resembles = excluded.resembles, inside = excluded.inside
	WHERE e.token = (SELECT replaces FROM r WHERE r.id = e.id)
	RETURNING token`,
	pg.UUID("id", func(in *Intent) pg.ID { return in.Record.ID }),
	pg.Text("name", func(in *Intent) string { return in.Record.Name }),
	pg.Text("scope", func(in *Intent) string { return in.Record.Scope }),
	pg.Text("key", func(in *Intent) string { return in.Record.Key }),
	pg.Text("label", func(in *Intent) string { return in.Record.Label }),
	pg.UUID("undoes", func(in *Intent) pg.ID { return in.Record.Undoes }),
	pg.Text("consumer", func(in *Intent) string { return in.Record.Consumer }),
	pg.Text("hop", func(in *Intent) string { return in.Record.Hop }),
	pg.Text("state", func(in *Intent) string { return string(in.wanted()) }),
	pg.Int("attempt", func(in *Intent) int { return in.Record.Attempt }),
	pg.UUID("token", func(in *Intent) pg.ID { return in.Token }),
	pg.Bool("undoable", func(in *Intent) bool { return in.Record.Undoable }),
	pg.Bytes("fingerprint", func(in *Intent) []byte { return in.Record.Fingerprint }),
	pg.Bytes("input", func(in *Intent) []byte { return in.Record.Input }),
	pg.Bigint("timeout", func(in *Intent) int64 { return in.Timeout.Microseconds() }),
	pg.UUID("likeness", func(in *Intent) pg.ID { return in.Likeness }),
	pg.Bigint("guard_for", func(in *Intent) int64 { return in.Window.Microseconds() }),
	pg.UUID("resembles", func(in *Intent) pg.ID { return in.Resembles }),
	pg.Text("inside", func(in *Intent) string { return idsAsText(in.Record.Inside) }),
	pg.UUID("replaces", func(in *Intent) pg.ID { return in.Record.Token }),
	pg.Bool("unread", func(in *Intent) bool { return in.Unread }),
	pg.Bool("only_of_kind", func(in *Intent) bool { return in.onlyOfItsKind }))

// QueueIntents writes intents under their leases, and fills in their answers.
func QueueIntents(b *pg.Batch, lease time.Duration, intents []*Intent) {
	fenceIntents(b, lease, intents...)
	queueIntents(b, intents)
}

func queueIntents(b *pg.Batch, intents []*Intent) {
	if len(intents) == 0 {
		return
	}
	b.DB.Records.Add(len(intents))
	watch := new(stopwatch)
	q := putIntents.Queue(b, intents, watch)
	pg.ReturnedIDs(q, func(written map[pg.ID]bool) {
		for _, in := range intents {
			in.State, in.Deadline = "", watch.started.Add(in.Timeout)
			if written[in.Token] {
				in.State = in.wanted()
			}
		}
	})
	for _, in := range intents {
		noteForeignCall(b, in.ForeignTask, in.Record.ID, in.Token)
	}
}

// noteForeignCall makes a task, if one is given, the caller of the attempt that
// was written with token.
func noteForeignCall(b *pg.Batch, task, effect, token pg.ID) {
	if task.IsZero() {
		return
	}
	b.Queue(`INSERT INTO {schema}.journal_effect_callers (task, effect, attempt)
		SELECT $1::uuid, id, attempt FROM {schema}.journal_effects WHERE id = $2::uuid AND token = $3::uuid
		ON CONFLICT (task, effect) DO UPDATE SET attempt = excluded.attempt`, task.Arg(), effect.Arg(), token.Arg())
}

func fenceIntents(b *pg.Batch, length time.Duration, intents ...*Intent) {
	fenceOnce(b, length, pg.ColumnOf(intents, func(in *Intent) schema.Lease { return in.Lease }))
}

// fenceOnce fences each lease once, since a task's parallel steps share one. It skips those that are zero.
func fenceOnce(b *pg.Batch, length time.Duration, all []schema.Lease) {
	leases := map[schema.Lease]bool{}
	for _, lease := range all {
		if !lease.ID.IsZero() {
			leases[lease] = true
		}
	}
	if len(leases) > 0 {
		schema.FenceLeases(b, length, slices.Collect(maps.Keys(leases))...)
	}
}

// postpone moves the deadline of a committed intent, whose call has not begun,
// to length from now. The new token fails whoever acts on the old deadline. The
// result is zero if someone has done so already.
func postpone(ctx context.Context, db *pg.DB, lease time.Duration, in *Intent, token pg.ID, length time.Duration) (deadline time.Time, err error) {
	watch, moved := new(stopwatch), false
	err = db.Do(ctx, func(b *pg.Batch) {
		fenceIntents(b, lease, in)
		b.Queue(`UPDATE {schema}.journal_effects SET token = $4::uuid, deadline = greatest(deadline, `+deadlineIn("$5::bigint")+`)
			WHERE id = $2::uuid AND token = $3::uuid`, watch, in.Record.ID.Arg(), in.Token.Arg(), token.Arg(), length.Microseconds()).
			Exec(pg.Affected(&moved))
	})
	if err != nil || !moved {
		return time.Time{}, err
	}
	return watch.started.Add(length), nil
}
