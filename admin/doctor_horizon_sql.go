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
