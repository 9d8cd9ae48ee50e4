package recovery

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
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
	// RootsNoted is set once the roots of all its tasks are known to be old.
	RootsNoted bool
}

// Beat is what a worker knows of the broker when it commits a beat.
type Beat struct {
	Consumer string
	// Mirrored is the beat that NATS has.
	Mirrored int64
	// MirrorCounts is false if that beat was for a stream that has since been made anew.
	MirrorCounts bool
	AckedThrough uint64
	// StreamBegan and StreamSeen are as package broker has them.
	StreamBegan, StreamSeen time.Time
	BrokerTime              time.Time
	// UnsentNoted is set once noteUnsentRoots has run. Until then no loss is recorded.
	UnsentNoted bool
}

// Timeline is a consumer's last beat, and the losses of all consumers.
type Timeline struct {
	Beat         int64
	BeatAt       time.Time
	AckedThrough uint64
	// HadMirror is set if NATS had a copy of the beat before this one.
	HadMirror bool
	// Server changes whenever Postgres is started, or the table of beats is put back from a dump or a copy.
	Server string
	Losses []Loss
}

// LoadTimeline reads it. The beat is 0 if the consumer has none.
func LoadTimeline(ctx context.Context, db *pg.DB, consumer string) (t Timeline, err error) {
	err = db.Do(ctx, func(b *pg.Batch) { readTimeline(b, consumer, &t) })
	return t, err
}

func readTimeline(b *pg.Batch, consumer string, t *Timeline) {
	b.Queue(`SELECT concat_ws('/', extract(epoch FROM pg_postmaster_start_time()), oid, '{schema}.recovery_beats'::regclass::oid)
		FROM pg_catalog.pg_database WHERE datname = current_database()`).QueryRow(func(row pgx.Row) error { return row.Scan(&t.Server) })
	pg.Each(b.Queue(`SELECT beat, at, acked_through, mirrored FROM {schema}.recovery_beats WHERE consumer = $1::text`, consumer),
		func(rows pgx.Rows) error { return rows.Scan(&t.Beat, &t.BeatAt, &t.AckedThrough, &t.HadMirror) })
	pg.Each(b.Queue(`SELECT seq, consumer, noticed_at, broker_time, survived_at, acked_through, recovered_at IS NOT NULL, roots_noted
		FROM {schema}.recovery_losses ORDER BY seq`), func(rows pgx.Rows) error {
		var l Loss
		err := rows.Scan(&l.Seq, &l.Consumer, &l.NoticedAt, &l.BrokerTime, pg.NullTime(&l.SurvivedAt), &l.AckedThrough, &l.Recovered, &l.RootsNoted)
		t.Losses = append(t.Losses, l)
		return err
	})
}

// commitBeat raises the beat past its mirror. If the mirror was ahead, it records
// the loss in the same transaction, since the new beat hides it. Without UnsentNoted
// it does neither then, and the beat that it returns is below the mirror.
func commitBeat(ctx context.Context, db *pg.DB, beat Beat) (t Timeline, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Lock("beat/" + beat.Consumer)
		if beat.MirrorCounts && beat.UnsentNoted {
			b.Queue(`INSERT INTO {schema}.recovery_losses (consumer, broker_time, survived_at, acked_through)
				SELECT $1::text, $2::timestamptz, b.at, CASE WHEN b.stream_seen >= $4::bigint THEN b.acked_through ELSE 0 END
				FROM (SELECT) one LEFT JOIN {schema}.recovery_beats b ON b.consumer = $1::text WHERE coalesce(b.beat, 0) < $3::bigint`,
				beat.Consumer, pg.TimeArg(beat.BrokerTime), beat.Mirrored, beat.StreamBegan.UnixNano())
		}
		b.Queue(`INSERT INTO {schema}.recovery_beats AS b SELECT $1::text, $2::bigint + 1, clock_timestamp(), $3::bigint, $4::bigint, $2::bigint > 0
			WHERE $5::boolean OR coalesce((SELECT beat FROM {schema}.recovery_beats WHERE consumer = $1::text), 0) >= $2::bigint
			ON CONFLICT (consumer) DO UPDATE SET beat = greatest(b.beat + 1, excluded.beat), at = excluded.at,
				acked_through = excluded.acked_through, stream_seen = excluded.stream_seen, mirrored = excluded.mirrored`,
			beat.Consumer, beat.Mirrored, int64(beat.AckedThrough), beat.StreamSeen.UnixNano(), beat.UnsentNoted || !beat.MirrorCounts)
		readTimeline(b, beat.Consumer, &t)
	})
	return t, err
}

// MarkRecovered ends the alarm of a consumer's losses up to a given one. rewoundTo is
// the first sequence that is delivered again, or 0. The last beat stops vouching for
// those, or a later loss that went back to this moment would not redo them.
//
// If the stream lacks some of the lost messages, any task that was sent during the alarm
// may be one of theirs. The loss then counts as lasting until now.
func MarkRecovered(ctx context.Context, db *pg.DB, through Loss, rewoundTo uint64, lacking bool, actor, detail string) error {
	return db.Do(ctx, func(b *pg.Batch) {
		if rewoundTo > 0 {
			b.Queue(`UPDATE {schema}.recovery_beats SET acked_through = least(acked_through, $2::bigint - 1) WHERE consumer = $1::text`,
				through.Consumer, int64(rewoundTo))
		}
		b.Queue(`UPDATE {schema}.recovery_losses SET recovered_at = now(), broker_time = broker_time + CASE WHEN $3::boolean THEN now() - noticed_at ELSE '0' END
			WHERE consumer = $1::text AND seq <= $2::bigint AND recovered_at IS NULL`, through.Consumer, through.Seq, lacking)
		schema.Audit(b, actor, "recover", []schema.AuditRecord{{Target: pg.NewToken(), Consumer: through.Consumer, Detail: detail}})
	})
}

// OldRoot is the root of a task whose message was stored before a loss.
type OldRoot struct {
	Scope, Key string
	StoredAt   time.Time
}

var noteOldRoots = pg.NewBulk(`
	INSERT INTO {schema}.recovery_old_roots AS o (scope, key, stored_at)
	SELECT scope, key, min(stored_at) FROM {rows} GROUP BY scope, key ORDER BY scope, key
	ON CONFLICT (scope, key) DO UPDATE SET stored_at = excluded.stored_at WHERE excluded.stored_at < o.stored_at`,
	pg.Text("scope", func(r OldRoot) string { return r.Scope }),
	pg.Text("key", func(r OldRoot) string { return r.Key }),
	pg.Time("stored_at", func(r OldRoot) time.Time { return r.StoredAt }))

// RecordOldRoots records roots before their tasks run.
func RecordOldRoots(ctx context.Context, db *pg.DB, roots []OldRoot) error {
	return db.Do(ctx, func(b *pg.Batch) {
		noteOldRoots.Queue(b, roots)
	})
}

// recordLostRoots records some of a loss's roots, and whether those were the last.
func recordLostRoots(ctx context.Context, db *pg.DB, roots []OldRoot, loss Loss, last bool) error {
	return db.Do(ctx, func(b *pg.Batch) {
		noteOldRoots.Queue(b, roots)
		b.Queue(`UPDATE {schema}.recovery_losses SET roots_noted = true WHERE seq = $1::bigint AND noticed_at = $2::timestamptz AND $3::boolean`,
			loss.Seq, pg.TimeArg(loss.NoticedAt), last)
	})
}

// noteUnsentRoots records the roots of the messages that the outbox is to send now. A
// relay may have sent them in the time that was lost, and their tasks may have run.
func noteUnsentRoots(ctx context.Context, db *pg.DB, at time.Time) error {
	roots := map[OldRoot]bool{}
	err := db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT scope, key, envelope FROM {schema}.relay_unsent o WHERE not_before <= now()`), func(rows pgx.Rows) error {
			root := OldRoot{StoredAt: at}
			var envelope []byte
			var m schema.Message
			if err := rows.Scan(&root.Scope, &root.Key, &envelope); err != nil {
				return err
			}
			_ = m.OpenEnvelope(envelope) // One that does not open is not sent either.
			id, _ := semel.FromHeader(m.Header)
			root.Key = cmp.Or(id.Root, root.Key)
			roots[root] = true
			return nil
		})
	})
	if err != nil || len(roots) == 0 {
		return err
	}
	return RecordOldRoots(ctx, db, slices.Collect(maps.Keys(roots)))
}

// oldRootTime is the StoredAt that was noted for a root, or zero.
func oldRootTime(ctx context.Context, db *pg.DB, scope, key string) (storedAt time.Time, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT stored_at FROM {schema}.recovery_old_roots WHERE scope = $1::text AND key = $2::text`, scope, key),
			func(rows pgx.Rows) error { return rows.Scan(&storedAt) })
	})
	return storedAt, err
}

func anyOldRoot(ctx context.Context, db *pg.DB, roots []OldRoot) (found bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT `+schema.AnyOldRoot, pg.ColumnOf(roots, func(r OldRoot) string { return r.Scope }), pg.ColumnOf(roots, func(r OldRoot) string { return r.Key })).
			QueryRow(func(row pgx.Row) error { return row.Scan(&found) })
	})
	return found, err
}
