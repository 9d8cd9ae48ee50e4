package admin

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
)

// holdback is what keeps Postgres from removing the rows that are gone.
type holdback struct {
	// Kind is "session", "prepared transaction" or "replication slot", and Name the
	// process id, the transaction's identifier or the slot's name.
	Kind, Name string
	// The rest of a session's description is empty if this role may not see it.
	Role, Application, State string
	// For is at least how long it has held them.
	For time.Duration
}

// A slot has no start time, and that of another role's session is hidden. But it is
// older than each row of activity that was written after its snapshot. A session with
// an id of its own comes first, since it gives its age to the snapshots of all others.
const oldestHoldback = `SELECT kind, name, role, application, state, coalesce(now() - least(since, (
		SELECT min(minute) + interval '1 min' FROM {schema}.task_activity a
		WHERE minute > now() - interval '24 hours' AND age(a.xmin) < h.age)), '0') FROM (
	SELECT 'session' AS kind, pid::text AS name, coalesce(usename::text, '') AS role, coalesce(application_name, '') AS application,
			coalesce(state, '') AS state, xact_start AS since, age(backend_xid) AS own_age,
			greatest(age(backend_xid), CASE WHEN coalesce(datname = current_database(), true) THEN age(backend_xmin) END) AS age
		FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND usename IS NOT NULL AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
	UNION ALL SELECT 'prepared transaction', gid, owner, '', '', prepared, age(transaction), age(transaction) FROM pg_prepared_xacts
	UNION ALL SELECT 'replication slot', slot_name, '', '', '', NULL, NULL, age(xmin) FROM pg_replication_slots) h
	WHERE age IS NOT NULL ORDER BY age DESC, own_age DESC NULLS LAST, since LIMIT 1`

// readHoldback returns the zero value if there is none.
func readHoldback(ctx context.Context, db *pg.DB) (holdback, error) {
	found, err := pg.Collect[holdback](ctx, db, oldestHoldback)
	if len(found) == 0 {
		return holdback{}, err
	}
	return found[0], nil
}

// durability is the server's settings that bear on whether a commit lasts.
type durability struct {
	SynchronousCommit     string
	Fsync, FullPageWrites bool
	InRecovery            bool
	Standbys              int
	SynchronousStandbys   string
	Unlogged              []string
}

// readDurability reads them as this session has them.
func readDurability(ctx context.Context, db *pg.DB) (durability, error) {
	rows, err := pg.Collect[durability](ctx, db, `SELECT current_setting('synchronous_commit'),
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
			FROM {schema}.relay_unsent o
			UNION ALL (SELECT subject, 0, stream, sent_at, false FROM {schema}.relay_sent ORDER BY created_at DESC LIMIT 10000)) m
		GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT $1::int`, limit)
}
