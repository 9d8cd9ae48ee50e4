package admin

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// readGroups counts all that is unfinished. A message's age starts when its delay ends.
func readGroups(ctx context.Context, db *pg.DB) ([]Group, error) {
	group := func(kind, from, age, stuck, condition string) string {
		return `SELECT '` + kind + `', consumer, shown_state, shown_reason, count(*), min(` + age + `), bool_or(` + stuck + `)
			FROM (` + from + `) v WHERE ` + condition + ` GROUP BY 2, 3, 4`
	}
	const noRetry = `NOT EXISTS (SELECT FROM {schema}.task_pending p WHERE p.key = v.key AND p.scope = v.scope
		AND ` + schema.GoesOn + ` AND p.envelope IS NOT NULL AND NOT p.aside OFFSET 0)`
	return scanAll(ctx, db, func(rows pgx.Rows, g *Group) error {
		err := rows.Scan(&g.Kind, &g.Consumer, &g.State, &g.Reason, &g.Count, &g.Oldest, &g.NeedsPerson)
		g.Remedy = Remedy(g.Reason)
		return err
	}, group("task", tasksView.from, schema.ParkedSince, schema.NeedsPerson, `state <> 'queued'`)+
		` UNION ALL `+group("effect", effectsView.from, "created_at", `shown_state <> 'unknown' OR NOT `+schema.IsSaidAbsent+` AND `+noRetry,
		`shown_reason <> '' AND id = ANY (ARRAY(`+openEffects+`))`)+
		` UNION ALL `+group("message", unsentView.from, "not_before", "true", "true"))
}

// countUnverified counts the kept messages that a stream may hold twice.
func countUnverified(ctx context.Context, db *pg.DB) (n int64, err error) {
	err = db.Pool().QueryRow(ctx, db.SQL(`SELECT count(*) FROM {schema}.relay_outbox_sent WHERE unverified`)).Scan(&n)
	return n, err
}

func readLimits(ctx context.Context, db *pg.DB) ([]Limit, error) {
	return scanAll(ctx, db, func(rows pgx.Rows, l *Limit) error {
		return rows.Scan(&l.Name, &l.Running, &l.WaitedSeconds, pg.NullTime(&l.ClosedUntil))
	}, `SELECT name, (SELECT count(*) FROM {schema}.journal_permits p WHERE p.name = l.name AND expires_at > now()),
			extract(epoch FROM sum(waited))::float8, max(closed_until) FILTER (WHERE closed_until > now())
		FROM {schema}.journal_limits l GROUP BY name ORDER BY name`)
}

// readActivity returns each of the last minutes, this one included, for a consumer
// or, if that is empty, for all.
func readActivity(ctx context.Context, db *pg.DB, consumer string, minutes int) ([]Minute, error) {
	return pg.Collect[Minute](ctx, db, `SELECT minute, coalesce(sum(done), 0)::bigint, coalesce(sum(duplicates), 0)::bigint, coalesce(sum(parked), 0)::bigint,
			coalesce(sum(given_up), 0)::bigint
		FROM generate_series(date_trunc('minute', now()) - ($2::int - 1) * interval '1 min', now(), interval '1 min') AS m(minute)
		LEFT JOIN (SELECT minute, done, duplicates, parked, given_up FROM {schema}.task_activity WHERE $1::text IN ('', consumer)
			UNION ALL SELECT date_trunc('minute', min(at)), 0, 0, 0, 1 FROM {schema}.admin_audit
				WHERE action = 'discard' AND at > now() - $2::int * interval '1 min' AND $1::text IN ('', consumer) GROUP BY target) a USING (minute)
		GROUP BY 1 ORDER BY 1`, consumer, minutes)
}
