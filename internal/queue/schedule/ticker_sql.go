package schedule

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
)

// outlook is what there is for a ticker to do.
type outlook struct {
	at time.Time
	// any is false if there is no schedule. Otherwise nextLook is how soon one is to be looked at.
	any      bool
	nextLook time.Duration
	// awaitsAcks is set if a tick may be waiting to hear how far this consumer has got.
	awaitsAcks bool
}

func readOutlook(ctx context.Context, db *pg.DB, consumer string) (o outlook, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT now(), first IS NOT NULL, coalesce(least(first, now() + interval '1 hour') - now(), '0'),
				coalesce((SELECT max(sent_by) FROM {schema}.schedules) > (SELECT acked_until FROM {schema}.schedule_consumers WHERE name = $1::text), false)
			FROM (SELECT min(look_at) AS first FROM {schema}.schedules) s`, consumer).
			QueryRow(func(row pgx.Row) error { return row.Scan(&o.at, &o.any, &o.nextLook, &o.awaitsAcks) })
	})
	return o, err
}

func writeReach(ctx context.Context, db *pg.DB, consumer string, p broker.Reach, ackedUntil time.Time) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.schedule_consumers (name, stream_subjects, filter, acked_until) VALUES ($1::text, $2::text, $3::text, $4::timestamptz)
			ON CONFLICT (name) DO UPDATE SET stream_subjects = excluded.stream_subjects, filter = excluded.filter, acked_until = excluded.acked_until`,
			consumer, subject.Regexp(p.StreamSubjects...), subject.Regexp(p.Filter...), pg.TimeArg(ackedUntil))
	})
}

// lockDue opens a transaction that has some of the schedules that are to be looked at.
func lockDue(ctx context.Context, db *pg.DB, lease time.Duration) (tx *pg.Tx, looks []*look, now time.Time, err error) {
	b := db.OwnBatch(lease)
	b.Queue(`SELECT ` + Now).QueryRow(func(row pgx.Row) error { return row.Scan(&now) })
	pg.Each(b.Queue(`SELECT `+columns+`, payload, looks FROM {schema}.schedules s
		WHERE look_at <= now() ORDER BY look_at LIMIT $1::int FOR UPDATE SKIP LOCKED`, roundSize),
		func(rows pgx.Rows) error {
			l := new(look)
			looks = append(looks, l)
			return rows.Scan(l.targets(&l.Payload, &l.looks)...)
		})
	if tx, err = db.Begin(ctx, b); err != nil || len(looks) == 0 {
		return tx, nil, now, err
	}
	if err := readPrevious(ctx, db, tx, looks); err != nil {
		tx.End(ctx)
		return nil, nil, now, err
	}
	return tx, looks, now, nil
}

// readPrevious is a statement of its own. The one that takes a lock can get a newer row than its
// snapshot has, and would then miss the tick that the row names.
func readPrevious(ctx context.Context, db *pg.DB, tx *pg.Tx, looks []*look) error {
	b := db.NewBatch()
	pg.Each(b.Queue(`SELECT wanted.place, p.* FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS wanted(scope, name, place),
		LATERAL (SELECT * FROM {schema}.schedules WHERE scope = wanted.scope AND name = wanted.name AND NOT overlap OFFSET 0) s, LATERAL `+lastTick+` p`,
		pg.ColumnOf(looks, func(l *look) string { return l.Scope }), pg.ColumnOf(looks, func(l *look) string { return l.Name })),
		func(rows pgx.Rows) error {
			var place int
			var p previous
			if err := rows.Scan(append([]any{&place}, p.targets()...)...); err != nil {
				return err
			}
			looks[place-1].previous = p
			return nil
		})
	return tx.Send(ctx, b)
}

// A schedule that is behind takes its place after the others that are due, so it keeps none waiting.
var saveLooks = pg.NewBulk(`
	UPDATE {schema}.schedules s SET next_tick = r.next_tick, last_tick = r.last_tick, last_key = coalesce(nullif(r.sent_key, ''), s.last_key),
		earlier = r.earlier::jsonb, looks = r.looks, error = r.error,
		sent_by = CASE WHEN r.unread THEN coalesce(s.sent_by, clock_timestamp()) WHEN r.sent_key = '' THEN s.sent_by END,
		look_at = greatest(clock_timestamp() + r.again * interval '1 microsecond', `+lookWhenDue("r.next_tick")+`)
	FROM {rows} WHERE s.ctid = (SELECT ctid FROM {schema}.schedules WHERE scope = r.scope AND name = r.name)`,
	pg.Text("scope", func(l *look) string { return l.Scope }),
	pg.Text("name", func(l *look) string { return l.Name }),
	pg.Time("next_tick", func(l *look) time.Time { return l.Next }),
	pg.Time("last_tick", func(l *look) time.Time { return l.Last }),
	pg.Text("sent_key", (*look).sentKey),
	pg.Text("earlier", func(l *look) string { return l.earlierJSON() }),
	pg.Int("looks", func(l *look) int { return l.looks }),
	pg.Text("error", func(l *look) string { return l.error }),
	pg.Bool("unread", func(l *look) bool { return l.unread }),
	pg.Bigint("again", func(l *look) int64 { return l.again.Microseconds() }))

func (l *look) sentKey() string {
	if !l.sent {
		return ""
	}
	return Key(l.Name, l.Last)
}
