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
	// asLogin is set if it was seen by the role that logged in.
	asLogin bool
}

// stalledSessions selects the sessions that are in a transaction which Semel began, hold locks
// in it, and stand in the middle of a round trip: the rest of a batch has not come, or an
// answer is not being read. No timeout of Postgres before version 17 covers that state.
//
// A handler's COPY, or a result that it reads slowly, looks the same and is left alone. Of
// Semel's statements in a handler's transaction, only the claim has a large answer. $1 is the
// schema, $2 the statement that takes an advisory lock.
const stalledSessions = `FROM (SELECT pid, state_change, query, wait_event FROM pg_stat_activity
		WHERE datname = current_database() AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite') OFFSET 0) a
	WHERE EXISTS (SELECT FROM pg_locks mark WHERE mark.pid = a.pid AND locktype = 'advisory' AND classid = ` + pg.MarkClass + `::oid AND objsubid = 2
			AND (objid = ` + pg.MarkOwn + ` OR wait_event = 'ClientRead' AND query !~* '\mcopy\M' OR query ~ '{schema}\.task_(keys|pending)\M') OFFSET 0)
		AND (query = $2::text OR EXISTS (
			SELECT FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
			WHERE l.pid = a.pid AND l.mode <> 'AccessShareLock' AND n.nspname = $1::text OFFSET 0))`

// lookAs has the rest of the batch run as the role that logged in, if asLogin is set. A role
// that a session has taken with SET ROLE may neither see nor end the sessions of its login.
func lookAs(b *pg.Batch, asLogin bool) {
	if asLogin {
		b.Queue(`SELECT set_config('role', 'none', true)`)
	}
}

// findStalled lists those whose client has sent nothing for a time, once for each role that sees them.
func findStalled(ctx context.Context, db *pg.DB, silentFor time.Duration) (sessions []Session, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		for _, asLogin := range []bool{false, true} {
			lookAs(b, asLogin)
			pg.Each(b.Queue(`SELECT pid, state_change `+stalledSessions+` AND state_change < now() - $3::bigint * interval '1 millisecond'`,
				db.Schema(), pg.TakeLock, silentFor.Milliseconds()),
				func(rows pgx.Rows) error {
					session := Session{asLogin: asLogin}
					err := rows.Scan(&session.PID, &session.Since)
					sessions = append(sessions, session)
					return err
				})
		}
	})
	return sessions, err
}

// endStalled ends a session if it is still stalled where it was, which rolls its
// transaction back.
func endStalled(ctx context.Context, db *pg.DB, session Session) (ended bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		lookAs(b, session.asLogin)
		pg.Each(b.Queue(`SELECT pg_terminate_backend(pid) `+stalledSessions+` AND pid = $3::int AND state_change = $4::timestamptz`,
			db.Schema(), pg.TakeLock, session.PID, pg.TimeArg(session.Since)),
			func(rows pgx.Rows) error { return rows.Scan(&ended) })
	})
	return ended, err
}
