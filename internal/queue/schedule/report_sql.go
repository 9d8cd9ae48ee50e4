package schedule

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

const isTaken = `EXISTS (SELECT FROM {schema}.schedule_consumers c WHERE ` + takesSubject + `)`

// standings reads the rows s that a query selects, which gives their payloads as shown.
func standings(ctx context.Context, db *pg.DB, selection string, args ...any) (all []Standing, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT `+columns+`, s.shown, `+Now+`, s.error, `+isTaken+`, extract(epoch FROM now() - least(s.look_at, now()))::float8, p.*
			FROM (`+selection+`) s, LATERAL `+lastTick+` p ORDER BY s.scope, s.name`, args...),
			func(rows pgx.Rows) error {
				var s Standing
				var f signs
				var now time.Time
				var unlooked float64
				if err := rows.Scan(append(s.targets(&s.Payload, &now, &f.error, &f.taken, &unlooked), f.targets()...)...); err != nil {
					return err
				}
				s.Late, f.unattended = max(now.Sub(s.Next), 0), unlooked > lateAfter.Seconds()
				s.Due, s.Waits = !s.Next.After(now), !s.Overlap && f.unfinished()
				s.Trouble, s.Cause = s.diagnose(&f)
				all = append(all, s)
				return nil
			})
	})
	return all, err
}

// List returns up to limit schedules after an address, in one scope or, if that is nil, in all.
func List(ctx context.Context, db *pg.DB, scope *string, after Address, limit int) ([]Standing, error) {
	return standings(ctx, db, `SELECT *, payload AS shown FROM {schema}.schedules WHERE (scope, name) > ($1::text, $2::text)
		AND coalesce(scope = $3::text, true) ORDER BY scope, name LIMIT $4::int`, after.Scope, after.Name, scope, limit)
}

// Find returns one schedule, or nil.
func Find(ctx context.Context, db *pg.DB, a Address) (*Standing, error) {
	if err := a.check(); err != nil {
		return nil, a.refuse(err)
	}
	found, err := standings(ctx, db, `SELECT *, payload AS shown FROM {schema}.schedules s WHERE `+atAddress, a.Scope, a.Name)
	if len(found) == 0 {
		return nil, err
	}
	return &found[0], err
}

// Survey counts the schedules, and returns those that are due or in trouble, with no payloads.
func Survey(ctx context.Context, db *pg.DB) (total int64, notable []Standing, err error) {
	err = db.Read(ctx, func(rows pgx.Rows) error { return rows.Scan(&total) }, `SELECT count(*) FROM {schema}.schedules`)
	if err != nil || total == 0 {
		return 0, nil, err
	}
	notable, err = standings(ctx, db, `SELECT *, NULL::bytea AS shown FROM {schema}.schedules s WHERE next_tick <= `+Now+` OR NOT `+isTaken+`
		OR EXISTS (SELECT FROM {schema}.relay_outbox o WHERE o.key = s.last_key OFFSET 0) OR EXISTS (SELECT `+pendingTick+` OFFSET 0) OFFSET 0`)
	return total, notable, err
}
