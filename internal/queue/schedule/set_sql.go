package schedule

import (
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// Now is the time by which ticks are due.
const Now = `(SELECT coalesce(max(at), clock_timestamp()) FROM {schema}.schedule_clock)`

// columns is a Schedule in a row s, but for its payload.
const columns = `s.scope, s.name, s.cron, s.zone, s.earlier, s.subject, s.latest_only, s.overlap, s.next_tick, s.last_tick`

// targets scans columns, and then more.
func (s *Schedule) targets(more ...any) []any {
	return append([]any{&s.Scope, &s.Name, &s.Cron, &s.Zone, &s.earlier, &s.Subject, &s.LatestOnly, &s.Overlap, &s.Next, pg.NullTime(&s.Last)}, more...)
}

func (s *Schedule) earlierJSON() string {
	encoded, _ := json.Marshal(append([]formerTiming{}, s.earlier...)) // Texts and recent times always encode.
	return string(encoded)
}

const atAddress = `s.scope = $1::text AND s.name = $2::text`

func scanInto(q *pgx.QueuedQuery, into **Schedule) {
	pg.Each(q, func(rows pgx.Rows) error {
		s := new(Schedule)
		*into = s
		return rows.Scan(s.targets(&s.Payload)...)
	})
}

// read returns a schedule or nil, and a time from after its lock was got.
func read(ctx context.Context, g pg.Guest, a Address, lock bool) (s *Schedule, now time.Time, err error) {
	statement := `SELECT ` + columns + `, payload FROM {schema}.schedules s WHERE ` + atAddress
	if lock {
		statement += ` FOR UPDATE`
	}
	err = g.Send(ctx, func(b *pg.Batch) {
		scanInto(b.Queue(statement, a.Scope, a.Name), &s)
		b.Queue(`SELECT ` + Now).QueryRow(func(row pgx.Row) error { return row.Scan(&now) })
	})
	return s, now, err
}

func (s *Schedule) arguments() []any {
	return []any{s.Scope, s.Name, s.Cron, s.Zone, s.earlierJSON(), s.Subject, s.Payload, s.LatestOnly, s.Overlap, pg.TimeArg(s.Next)}
}

func insert(ctx context.Context, g pg.Guest, s *Schedule) (added bool, err error) {
	err = g.Send(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.schedules (scope, name, cron, zone, earlier, subject, payload, latest_only, overlap, next_tick, look_at)
			VALUES ($1::text, $2::text, $3::text, $4::text, $5::text::jsonb, $6::text, $7::bytea, $8::boolean, $9::boolean, $10::timestamptz,
				`+lookWhenDue("$10::timestamptz")+`)
			ON CONFLICT DO NOTHING`, s.arguments()...).Exec(pg.Affected(&added))
	})
	return added, err
}

// replace stops waiting for a tick that went to another subject, which may be one that nothing takes.
func replace(ctx context.Context, g pg.Guest, s *Schedule) error {
	return g.Send(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.schedules s SET cron = $3::text, zone = $4::text, earlier = $5::text::jsonb, subject = $6::text, payload = $7::bytea,
				latest_only = $8::boolean, overlap = $9::boolean, next_tick = $10::timestamptz, look_at = `+lookWhenDue("$10::timestamptz")+`,
				last_key = CASE WHEN subject = $6::text THEN last_key END, sent_by = NULL, looks = 0, error = ''
			WHERE `+atAddress, s.arguments()...)
	})
}

// lookWhenDue is the real time at which a tick is due.
func lookWhenDue(tick string) string {
	return `coalesce((SELECT now() + make_interval(secs => extract(epoch FROM ` + tick + ` - max(at))) FROM {schema}.schedule_clock), ` + tick + `)`
}

func remove(ctx context.Context, g pg.Guest, a Address) (old *Schedule, err error) {
	err = g.Send(ctx, func(b *pg.Batch) {
		scanInto(b.Queue(`DELETE FROM {schema}.schedules s WHERE `+atAddress+` RETURNING `+columns+`, payload`, a.Scope, a.Name), &old)
	})
	return old, err
}
