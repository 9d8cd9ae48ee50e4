package admin

import (
	"context"
	"time"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// tally is how many unfinished records share a state and a reason.
type tally struct {
	// Kind is "task", "effect" or "message".
	Kind, Consumer, State, Reason string
	Count                         int64
	Oldest                        time.Time
	// NeedsPerson is set unless a worker is still seeing to all of them.
	NeedsPerson bool
}

// readTallies counts all that is unfinished. A message's age starts when its delay ends.
func readTallies(ctx context.Context, db *pg.DB) ([]tally, error) {
	group := func(kind, from, age, stuck, condition string) string {
		return `SELECT '` + kind + `', consumer, shown_state, shown_reason, count(*), min(` + age + `), bool_or(` + stuck + `)
			FROM (` + from + `) v WHERE ` + condition + ` GROUP BY 2, 3, 4`
	}
	const noRetry = `NOT EXISTS (SELECT FROM {schema}.task_pending p WHERE p.key = v.key AND p.scope = v.scope
		AND ` + schema.GoesOn + ` AND p.envelope IS NOT NULL AND NOT p.aside OFFSET 0)`
	return pg.Collect[tally](ctx, db, group("task", tasksView.from, schema.ParkedSince, schema.NeedsPerson, "true")+
		` UNION ALL `+group("effect", effectsView.from, "created_at", `shown_state <> 'unknown' OR `+noRetry,
		`shown_reason <> '' AND id = ANY (ARRAY(`+openEffects+`))`)+
		` UNION ALL `+group("message", unsentView.from, "not_before", "true", "true"))
}

// countUnverified counts the kept messages that a stream may hold twice.
func countUnverified(ctx context.Context, db *pg.DB) (n int64, err error) {
	err = db.Pool().QueryRow(ctx, db.SQL(`SELECT count(*) FROM {schema}.relay_sent WHERE unverified`)).Scan(&n)
	return n, err
}

// pauseRecord is a row of pauses.
type pauseRecord struct {
	Name     string
	Unknowns int
	Until    time.Time
}

// readPaused lists the effects that are paused.
func readPaused(ctx context.Context, db *pg.DB) ([]pauseRecord, error) {
	return pg.Collect[pauseRecord](ctx, db, `SELECT name, unknowns, until FROM {schema}.journal_pauses WHERE until IS NOT NULL ORDER BY name`)
}

// minute is the counts of one minute.
type minute struct {
	At                       time.Time
	Done, Duplicates, Parked int64
}

// readActivity returns each of the last minutes, this one included, for a consumer
// or, if that is empty, for all.
func readActivity(ctx context.Context, db *pg.DB, consumer string, minutes int) ([]minute, error) {
	return pg.Collect[minute](ctx, db, `SELECT minute, coalesce(sum(done), 0)::bigint, coalesce(sum(duplicates), 0)::bigint, coalesce(sum(parked), 0)::bigint
		FROM generate_series(date_trunc('minute', now()) - ($2::int - 1) * interval '1 min', now(), interval '1 min') AS m(minute)
		LEFT JOIN (SELECT * FROM {schema}.task_activity WHERE $1::text IN ('', consumer)) a USING (minute) GROUP BY 1 ORDER BY 1`, consumer, minutes)
}

// durability is the server's settings that bear on whether a commit lasts.
type durability struct {
	SynchronousCommit string
	// AsyncRoles have synchronous_commit off as a setting of their own.
	AsyncRoles            []string
	Fsync, FullPageWrites bool
	InRecovery            bool
	Standbys              int
	SynchronousStandbys   string
	Unlogged              []string
}

// readDurability reads them as this session has them.
func readDurability(ctx context.Context, db *pg.DB) (durability, error) {
	rows, err := pg.Collect[durability](ctx, db, `SELECT current_setting('synchronous_commit'),
		ARRAY(SELECT DISTINCT rolname::text FROM pg_catalog.pg_db_role_setting JOIN pg_catalog.pg_roles r ON r.oid = setrole, unnest(setconfig) AS setting
			WHERE setdatabase IN (0, (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()))
				AND setting ~* '^synchronous_commit=(off|false|no|0)$' ORDER BY 1),
		current_setting('fsync')::boolean, current_setting('full_page_writes')::boolean, pg_is_in_recovery(),
		(SELECT count(*) FROM pg_catalog.pg_stat_replication), current_setting('synchronous_standby_names'),
		ARRAY(SELECT relname::text FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
			WHERE nspname = $1::text AND relkind = 'r' AND relpersistence = 'u' ORDER BY 1)`, db.Schema())
	if err != nil {
		return durability{}, err
	}
	return rows[0], nil
}

// destination is a subject that the outbox sends to.
type destination struct {
	Subject string
	Unsent  int64
	// AckedBy is the stream that took the latest of its recent messages, if any.
	AckedBy string
	// NoStream is set if a relay has found none for one of its messages.
	NoStream bool
}

// readDestinations lists up to limit subjects of unsent and of recently sent
// messages, those with the most unsent first.
func readDestinations(ctx context.Context, db *pg.DB, limit int) ([]destination, error) {
	return pg.Collect[destination](ctx, db, `SELECT subject, sum(unsent)::bigint,
			coalesce((array_agg(stream ORDER BY sent_at DESC) FILTER (WHERE unsent = 0))[1], ''), bool_or(no_stream) FROM (
			SELECT subject, 1 AS unsent, '' AS stream, NULL::timestamptz AS sent_at, coalesce(reason = 'no_stream', false) AS no_stream
			FROM `+message.UnsentMessages+` o
			UNION ALL (SELECT subject, 0, stream, sent_at, false FROM {schema}.relay_sent ORDER BY created_at DESC LIMIT 10000)) m
		GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT $1::int`, limit)
}
