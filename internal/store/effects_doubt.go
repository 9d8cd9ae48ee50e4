package store

import (
	"context"
	"time"
)

// Doubt is a call whose record Postgres may have lost.
type Doubt struct {
	// Record is the effect as its caller would first write it.
	Record  *Effect
	Gap     Gap
	Timeout time.Duration
	Why     string
	// ForeignTask is as in EffectQuery.
	ForeignTask ID
	// Likeness is as in Intent. Window counts from the end of the gap.
	Likeness ID
	Window   time.Duration
}

// DoubtEffect makes unknown a call that may have been made during a gap: as early
// as its start, and ending as late as Timeout after its end. It leaves alone a
// record that has an outcome, or that has been doubted or sent since.
func (s *Store) DoubtEffect(ctx context.Context, d Doubt) error {
	e, token := d.Record, NewToken()
	return s.do(ctx, func(b *Batch) {
		b.queue(`INSERT INTO {schema}.effects AS e (id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable,
				fingerprint, input, inside, error, first_sent_at, deadline, likeness, guard_until)
			VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::uuid, $7::text, $8::text, 'unknown', 1, $9::uuid, $10::boolean,
				$11::bytea, $12::bytea, $13::uuid[], $14::text, $15::timestamptz, $16::timestamptz + $17::interval,
				$18::uuid, CASE WHEN $18::uuid IS NOT NULL THEN $16::timestamptz + $19::interval END)
			ON CONFLICT (id) DO UPDATE SET state = 'unknown', attempt = e.attempt + 1, token = excluded.token, error = excluded.error,
				consumer = excluded.consumer, hop = excluded.hop, updated_at = clock_timestamp(),
				first_sent_at = least(e.first_sent_at, excluded.first_sent_at), deadline = excluded.deadline,
				likeness = coalesce(excluded.likeness, e.likeness), guard_until = greatest(e.guard_until, excluded.guard_until)
			WHERE e.state IN ('failed', 'calling', 'unknown') AND coalesce(e.deadline < excluded.deadline, true)`,
			e.ID.arg(), e.Name, e.Scope, e.Key, e.Label, e.Undoes.arg(), e.Consumer, e.Hop, token.arg(), e.Undoable,
			e.Fingerprint, notNull(e.Input), idArgs(e.Inside), d.Why, timeArg(d.Gap.From), timeArg(d.Gap.Until), d.Timeout,
			d.Likeness.arg(), d.Window)
		b.noteForeignCall(d.ForeignTask, e.ID, token)
	})
}
