package store

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
)

// Loss is one consumer's finding that Postgres has lost commits.
type Loss struct {
	// Seq is 0 for a loss that has not been recorded yet.
	Seq      int64
	Consumer string
	// NoticedAt is by Postgres's clock, and BrokerTime the same moment by the broker's.
	NoticedAt, BrokerTime time.Time
	// SurvivedAt is the time of the last beat that Postgres still has, or zero.
	SurvivedAt time.Time
	// AckedThrough is a sequence up to which no task was lost.
	AckedThrough uint64
	Recovered    bool
}

// Beat is what a worker knows of the broker when it commits a beat.
type Beat struct {
	Consumer string
	// Mirrored is the beat that NATS has.
	Mirrored int64
	// MirrorCounts is false if that beat was for a stream that has since been made anew.
	MirrorCounts  bool
	AckedThrough  uint64
	StreamCreated time.Time
	BrokerTime    time.Time
	// RootsNoted is set once NoteUnsentRoots has run. Until then no loss is recorded.
	RootsNoted bool
}

// Timeline is a consumer's last beat, and the losses of all consumers.
type Timeline struct {
	Beat         int64
	BeatAt       time.Time
	AckedThrough uint64
	// HadMirror is set if NATS had a copy of the beat before this one.
	HadMirror bool
	Losses    []Loss
}

// Timeline reads it. The beat is 0 if the consumer has none.
func (s *Store) Timeline(ctx context.Context, consumer string) (t Timeline, err error) {
	err = s.do(ctx, func(b *Batch) { b.timeline(consumer, &t) })
	return t, err
}

func (b *Batch) timeline(consumer string, t *Timeline) {
	each(b.queue(`SELECT beat, at, acked_through, mirrored FROM {schema}.beats WHERE consumer = $1::text`, consumer),
		func(rows pgx.Rows) error { return rows.Scan(&t.Beat, &t.BeatAt, &t.AckedThrough, &t.HadMirror) })
	each(b.queue(`SELECT seq, consumer, noticed_at, broker_time, survived_at, acked_through, recovered_at IS NOT NULL
		FROM {schema}.losses ORDER BY seq`), func(rows pgx.Rows) error {
		var l Loss
		err := rows.Scan(&l.Seq, &l.Consumer, &l.NoticedAt, &l.BrokerTime, nullTime{&l.SurvivedAt}, &l.AckedThrough, &l.Recovered)
		t.Losses = append(t.Losses, l)
		return err
	})
}

// CommitBeat raises the beat past its mirror. If the mirror was ahead, it records
// the loss in the same transaction, since the new beat hides it. Without RootsNoted
// it does neither then, and the beat that it returns is below the mirror.
func (s *Store) CommitBeat(ctx context.Context, beat Beat) (t Timeline, err error) {
	created := beat.StreamCreated.UnixNano()
	err = s.do(ctx, func(b *Batch) {
		b.lock("beat/" + beat.Consumer)
		if beat.MirrorCounts && beat.RootsNoted {
			b.queue(`INSERT INTO {schema}.losses (consumer, broker_time, survived_at, acked_through)
				SELECT $1::text, $2::timestamptz, b.at, CASE WHEN b.stream_created = $4::bigint THEN b.acked_through ELSE 0 END
				FROM (SELECT) one LEFT JOIN {schema}.beats b ON b.consumer = $1::text WHERE coalesce(b.beat, 0) < $3::bigint`,
				beat.Consumer, timeArg(beat.BrokerTime), beat.Mirrored, created)
		}
		b.queue(`INSERT INTO {schema}.beats AS b SELECT $1::text, $2::bigint + 1, clock_timestamp(), $3::bigint, $4::bigint, $2::bigint > 0
			WHERE $5::boolean OR coalesce((SELECT beat FROM {schema}.beats WHERE consumer = $1::text), 0) >= $2::bigint
			ON CONFLICT (consumer) DO UPDATE SET beat = greatest(b.beat + 1, excluded.beat), at = excluded.at,
				acked_through = excluded.acked_through, stream_created = excluded.stream_created, mirrored = excluded.mirrored`,
			beat.Consumer, beat.Mirrored, int64(beat.AckedThrough), created, beat.RootsNoted || !beat.MirrorCounts)
		b.timeline(beat.Consumer, &t)
	})
	return t, err
}

// MarkRecovered ends the alarm of a consumer's losses up to a given one. rewoundTo is
// the first sequence that is delivered again, or 0. The last beat stops vouching for
// those, or a later loss that went back to this moment would not redo them.
func (s *Store) MarkRecovered(ctx context.Context, through Loss, rewoundTo uint64, actor, detail string) error {
	return s.do(ctx, func(b *Batch) {
		if rewoundTo > 0 {
			b.queue(`UPDATE {schema}.beats SET acked_through = least(acked_through, $2::bigint - 1) WHERE consumer = $1::text`,
				through.Consumer, int64(rewoundTo))
		}
		b.queue(`UPDATE {schema}.losses SET recovered_at = now() WHERE consumer = $1::text AND seq <= $2::bigint AND recovered_at IS NULL`,
			through.Consumer, through.Seq)
		b.Audit(actor, "recover", []AuditRecord{{Target: NewToken(), Consumer: through.Consumer, Detail: detail}})
	})
}

// OldRoot is the root of a task whose message was stored before a loss.
type OldRoot struct {
	Scope, Key string
	StoredAt   time.Time
}

var noteOldRoots = newBulk(1, `scope text, key text, stored_at timestamptz`, `
	INSERT INTO {schema}.old_roots AS o (scope, key, stored_at)
	SELECT scope, key, min(stored_at) FROM {rows} GROUP BY scope, key ORDER BY scope, key
	ON CONFLICT (scope, key) DO UPDATE SET stored_at = excluded.stored_at WHERE excluded.stored_at < o.stored_at`)

// NoteOldRoots records roots before their tasks run.
func (s *Store) NoteOldRoots(ctx context.Context, roots []OldRoot) error {
	return s.do(ctx, func(b *Batch) {
		b.queue(noteOldRoots.of(len(roots)),
			column(roots, func(r OldRoot) string { return r.Scope }),
			column(roots, func(r OldRoot) string { return r.Key }),
			column(roots, func(r OldRoot) pgtype.Timestamptz { return timeArg(r.StoredAt) }))
	})
}

// NoteUnsentRoots records the roots of the messages that the outbox is to send now. A
// relay may have sent them in the time that was lost, and their tasks may have run.
func (s *Store) NoteUnsentRoots(ctx context.Context, at time.Time) error {
	roots := map[OldRoot]bool{}
	err := s.do(ctx, func(b *Batch) {
		each(b.queue(`SELECT scope, key, envelope FROM `+unsentMessages+` o WHERE not_before <= now()`), func(rows pgx.Rows) error {
			root := OldRoot{StoredAt: at}
			var envelope []byte
			var m Message
			if err := rows.Scan(&root.Scope, &root.Key, &envelope); err != nil {
				return err
			}
			_ = m.openEnvelope(envelope) // One that does not open is not sent either.
			id, _ := semel.FromHeader(m.Header)
			root.Key = cmp.Or(id.Root, root.Key)
			roots[root] = true
			return nil
		})
	})
	if err != nil || len(roots) == 0 {
		return err
	}
	return s.NoteOldRoots(ctx, slices.Collect(maps.Keys(roots)))
}

// OldRootTime is the StoredAt that was noted for a root, or zero.
func (s *Store) OldRootTime(ctx context.Context, scope, key string) (storedAt time.Time, err error) {
	err = s.do(ctx, func(b *Batch) {
		each(b.queue(`SELECT stored_at FROM {schema}.old_roots WHERE scope = $1::text AND key = $2::text`, scope, key),
			func(rows pgx.Rows) error { return rows.Scan(&storedAt) })
	})
	return storedAt, err
}

// Gap is the time for which Postgres may lack a task's records.
type Gap struct{ From, Until time.Time }

// UnreviewedMemo returns the name of a memo that a task has made since a gap began,
// and for which it has not been held yet, or the empty string.
func (s *Store) UnreviewedMemo(ctx context.Context, consumer string, task semel.Identity, gap Gap) (name string, err error) {
	err = s.do(ctx, func(b *Batch) {
		each(b.queue(`SELECT name FROM {schema}.memos WHERE `+ofTask+` AND created_at + interval '0' > $5::timestamptz
			AND created_at + interval '0' > ALL (SELECT at FROM {schema}.attempts WHERE `+ofTask+`
				AND state = 'held' AND reason = $7::text AND at + interval '0' > $6::timestamptz) LIMIT 1`,
			task.Key, task.Scope, consumer, task.Hop, timeArg(gap.From), timeArg(gap.Until), string(ReasonUnclassified)),
			func(rows pgx.Rows) error { return rows.Scan(&name) })
	})
	return name, err
}
