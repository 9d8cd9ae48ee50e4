package upkeep

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// Session is a session of Postgres, as of one message from its client.
type Session struct {
	PID   int32
	Since time.Time
}

// stalledSessions selects this role's sessions that hold locks of Semel's, and stand
// in the middle of a round trip: the rest of a batch has not come, or an answer is
// not being read. No timeout of Postgres before version 17 covers that state.
//
// A user's own COPY, or a result that is read slowly, looks the same and is left
// alone. $1 is the schema, $2 the statement that takes an advisory lock.
const stalledSessions = `FROM (SELECT pid, state_change, query FROM pg_stat_activity
		WHERE datname = current_database() AND usename = current_user AND state = 'active' AND (
			wait_event = 'ClientRead' AND query !~* '\mcopy\M' OR
			wait_event = 'ClientWrite' AND strpos(query, '"' || $1::text || '".') > 0) OFFSET 0) a
	WHERE (query = $2::text OR EXISTS (
		SELECT FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE l.pid = a.pid AND l.mode <> 'AccessShareLock' AND n.nspname = $1::text OFFSET 0))`

// findStalled lists those whose client has sent nothing for a time.
func findStalled(ctx context.Context, db *pg.DB, silentFor time.Duration) (sessions []Session, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT pid, state_change `+stalledSessions+` AND state_change < now() - $3::bigint * interval '1 millisecond'`,
			db.Schema(), pg.TakeLock, silentFor.Milliseconds()),
			func(rows pgx.Rows) error {
				var session Session
				err := rows.Scan(&session.PID, &session.Since)
				sessions = append(sessions, session)
				return err
			})
	})
	return sessions, err
}

// endStalled ends a session if it is still stalled where it was, which rolls its
// transaction back.
func endStalled(ctx context.Context, db *pg.DB, session Session) (ended bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT pg_terminate_backend(pid) `+stalledSessions+` AND pid = $3::int AND state_change = $4::timestamptz`,
			db.Schema(), pg.TakeLock, session.PID, pg.TimeArg(session.Since)),
			func(rows pgx.Rows) error { return rows.Scan(&ended) })
	})
	return ended, err
}
