package store

import (
	"context"
	"time"
)

// DoubtEffect makes unknown a call that may have been made during a gap: as early
// as its start, and ending as late as timeout after its end. It leaves alone a
// record that has an outcome, or that has been doubted or sent since.
func (s *Store) DoubtEffect(ctx context.Context, e *Effect, gap Gap, timeout time.Duration, why string) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(`INSERT INTO {schema}.effects AS e (id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable,
				fingerprint, input, inside, error, first_sent_at, deadline)
			VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::uuid, $7::text, $8::text, 'unknown', 1, $9::uuid, $10::boolean,
				$11::bytea, $12::bytea, $13::uuid[], $14::text, $15::timestamptz, $16::timestamptz + $17::interval)
			ON CONFLICT (id) DO UPDATE SET state = 'unknown', attempt = e.attempt + 1, token = excluded.token, error = excluded.error,
				consumer = excluded.consumer, hop = excluded.hop, updated_at = clock_timestamp(),
				first_sent_at = least(e.first_sent_at, excluded.first_sent_at), deadline = excluded.deadline
			WHERE e.state IN ('failed', 'calling', 'unknown') AND coalesce(e.deadline < excluded.deadline, true)`,
			e.ID.arg(), e.Name, e.Scope, e.Key, e.Label, e.Undoes.arg(), e.Consumer, e.Hop, NewToken().arg(), e.Undoable,
			e.Fingerprint, notNull(e.Input), idArgs(e.Inside), why, timeArg(gap.From), timeArg(gap.Until), timeout)
	})
}
