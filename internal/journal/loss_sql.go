package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Doubt is a call whose record Postgres may have lost.
type Doubt struct {
	// Record is the effect as its caller would first write it.
	Record  *Effect
	Gap     Gap
	Timeout time.Duration
	Why     string
	// ForeignTask is as in EffectQuery.
	ForeignTask pg.ID
	// Likeness is as in Intent. Window counts from the end of the gap.
	Likeness pg.ID
	Window   time.Duration
}

// doubtEffect makes unknown a call that may have been made during a gap: as early
// as its start, and ending as late as Timeout after its end. It leaves alone a
// record that has an outcome, or that has been doubted or sent since.
func doubtEffect(ctx context.Context, db *pg.DB, d Doubt) error {
	e, token := d.Record, pg.NewToken()
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.journal_effects AS e (id, name, scope, key, label, undoes, consumer, hop, state, attempt, token, undoable,
				fingerprint, input, inside, error, first_sent_at, deadline, likeness, guard_until)
			VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::uuid, $7::text, $8::text, 'unknown', 1, $9::uuid, $10::boolean,
				$11::bytea, $12::bytea, $13::uuid[], $14::text, $15::timestamptz, $16::timestamptz + $17::interval,
				$18::uuid, CASE WHEN $18::uuid IS NOT NULL THEN $16::timestamptz + $19::interval END)
			ON CONFLICT (id) DO UPDATE SET state = 'unknown', attempt = e.attempt + 1, token = excluded.token, error = excluded.error,
				consumer = excluded.consumer, hop = excluded.hop, updated_at = clock_timestamp(),
				first_sent_at = least(e.first_sent_at, excluded.first_sent_at), deadline = excluded.deadline,
				likeness = coalesce(excluded.likeness, e.likeness), guard_until = greatest(e.guard_until, excluded.guard_until)
			WHERE e.state IN ('failed', 'calling', 'unknown') AND coalesce(e.deadline < excluded.deadline, true)`,
			e.ID.Arg(), e.Name, e.Scope, e.Key, e.Label, e.Undoes.Arg(), e.Consumer, e.Hop, token.Arg(), e.Undoable,
			e.Fingerprint, pg.NotNull(e.Input), pg.IDArgs(e.Inside), d.Why, pg.TimeArg(d.Gap.From), pg.TimeArg(d.Gap.Until), d.Timeout,
			d.Likeness.Arg(), d.Window)
		noteForeignCall(b, d.ForeignTask, e.ID, token)
	})
}

// Gap is the time for which Postgres may lack a task's records.
type Gap struct{ From, Until time.Time }

// unreviewedMemo returns the name of a memo that a task has made since a gap began,
// and for which it has not been held yet, or the empty string.
func unreviewedMemo(ctx context.Context, db *pg.DB, consumer string, task semel.Identity, gap Gap) (name string, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT name FROM {schema}.journal_memos WHERE `+ofTask+` AND created_at + interval '0' > $5::timestamptz
			AND created_at + interval '0' > ALL (SELECT at FROM {schema}.task_attempts WHERE `+ofTask+`
				AND state = 'held' AND reason = $7::text AND at + interval '0' > $6::timestamptz) LIMIT 1`,
			task.Key, task.Scope, consumer, task.Hop, pg.TimeArg(gap.From), pg.TimeArg(gap.Until), string(schema.ReasonUnclassified)),
			func(rows pgx.Rows) error { return rows.Scan(&name) })
	})
	return name, err
}

// LossRecord is what the schema's workers have found of lost commits.
type LossRecord struct {
	// Alarmed is set while a loss waits for an operator.
	Alarmed bool
	// Recent spans the losses whose requests may still be retried. It is zero if there is none.
	Recent Gap
}

// ReadLossRecord fills it in when the batch is sent.
func ReadLossRecord(b *pg.Batch, r *LossRecord) {
	b.Queue(`SELECT count(*) > count(recovered_at), min(coalesce(survived_at, 'epoch')), max(noticed_at) FROM {schema}.recovery_losses
		WHERE recovered_at IS NULL OR recovered_at > now() - $1::interval`, schema.DefaultRetention).
		QueryRow(func(row pgx.Row) error {
			return row.Scan(&r.Alarmed, pg.NullTime(&r.Recent.From), pg.NullTime(&r.Recent.Until))
		})
}
