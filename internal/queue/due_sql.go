package queue

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// Due says which tasks to take.
type Due struct {
	Consumer string
	Subjects string // a regular expression
	// Orphaned is how long a task on another subject must be overdue.
	Orphaned time.Duration
	Lease    time.Duration
	Limit    int
	// Running is the taker's own tasks. It knows that they have not crashed, even
	// if an outage has let their leases lapse.
	Running []pg.ID
	// Horizon is how far ahead Taken.Next looks.
	Horizon time.Duration
	Cursors *DueCursors
}

// DueCursors is where a taker's searches start: for tasks on its subjects, for those
// on others, and for wakeups.
type DueCursors struct{ Own, Others, Wakeups pg.Cursor }

// Taken is what LeaseDueRows found.
type Taken struct {
	Rows []*task.Pending
	// Next is how soon another task is due, or 0 if none is within the horizon.
	Next time.Duration
	// HasWakeups is set if some of the consumer's tasks are to be looked at.
	HasWakeups bool
}

const (
	// These have the consumer in $1 and the subjects in $2.
	ownTasks    = `FROM {schema}.task_pending WHERE consumer = $1::text AND envelope IS NOT NULL AND subject ~ $2::text`
	othersTasks = `FROM {schema}.task_pending WHERE consumer = $1::text AND envelope IS NOT NULL AND subject !~ $2::text`
	ownWakeups  = `FROM {schema}.journal_wakeups WHERE consumer = $1::text`

	dueColumns = `id, crashes, due_at, octet_length(envelope) + coalesce(octet_length(payload), 0) AS size`

	// leaseDue goes on from a WITH that has locked the rows in candidates. It has the
	// limit in $4, the token in $5, the lease in $6, task.SuspectCrashes in $7 and the bytes in $8.
	leaseDue = `due AS MATERIALIZED (SELECT id, crashes FROM (
			SELECT id, crashes, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before FROM candidates LIMIT $4::int) c
			WHERE before < $8::bigint)
		UPDATE {schema}.task_pending p SET state = 'running', token = $5::uuid, due_at = clock_timestamp() + $6::interval,
			crashes = p.crashes + (p.crashes < $7::int)::int, waits = NULL, updated_at = now(),
			reason = CASE WHEN ` + schema.GoesOn + ` THEN reason ELSE 'woken' END, error = CASE WHEN ` + schema.GoesOn + ` THEN error ELSE '' END
		WHERE p.id = ANY (ARRAY(SELECT id FROM due))
		RETURNING p.id, p.aside, p.scope, p.key, p.hop, p.subject, p.envelope, p.payload, p.stream, p.stream_seq, p.stored_at,
			coalesce((SELECT cancelled FROM {schema}.task_keys WHERE id = p.id), ''), ` + task.ProgressColumns + `, (SELECT crashes FROM due WHERE due.id = p.id)`
)

var (
	takeDue = `WITH own AS (
			SELECT ` + dueColumns + ` ` + ownTasks + ` AND ` + pg.DueSince("$3") + ` AND id <> ALL ($9::uuid[])
			ORDER BY due_at LIMIT $4::int FOR UPDATE SKIP LOCKED),
		orphaned AS (
			SELECT ` + dueColumns + ` ` + othersTasks + ` AND ` + pg.DueSince("$11") + ` AND due_at < now() - $10::interval AND id <> ALL ($9::uuid[])
			ORDER BY due_at LIMIT $4::int FOR UPDATE SKIP LOCKED),
		candidates AS (SELECT * FROM own UNION ALL SELECT * FROM orphaned), ` + leaseDue

	nextDue = `SELECT ` + pg.CursorColumns("pending_by_due", ownTasks, "$3") + `, ` + pg.CursorColumns("pending_by_due", othersTasks, "$4") + `,
		` + pg.CursorColumns("wakeups_by_due", ownWakeups, "$5") + `,
		(SELECT coalesce(min(due_at) - now(), '0') FROM {schema}.task_pending
			WHERE consumer = $1::text AND due_at > now() AND due_at <= now() + $6::interval),
		(SELECT min(due_at) ` + ownWakeups + ` AND ` + pg.DueSince("$5") + `) IS NOT NULL`
)

// LeaseDueRows leases the tasks that are due, lapsed leases among them.
func LeaseDueRows(ctx context.Context, db *pg.DB, due Due) (taken Taken, err error) {
	token := pg.NewToken()
	own, others, wakeups := due.Cursors.Own.Move(), due.Cursors.Others.Move(), due.Cursors.Wakeups.Move()
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(takeDue, due.Consumer, due.Subjects, pg.TimeArg(own.From()), due.Limit, token.Arg(), due.Lease, task.SuspectCrashes, maxQueueBytes,
			pg.IDArgs(due.Running), due.Orphaned, pg.TimeArg(others.From())),
			func(rows pgx.Rows) error {
				p, err := scanLeased(rows, token)
				taken.Rows = append(taken.Rows, p)
				return err
			})
		b.Queue(nextDue, due.Consumer, due.Subjects, own.Arg(), others.Arg(), wakeups.Arg(), due.Horizon).QueryRow(func(row pgx.Row) error {
			return row.Scan(slices.Concat(own.Targets(), others.Targets(), wakeups.Targets(), []any{&taken.Next, &taken.HasWakeups})...)
		})
	})
	if err != nil {
		return Taken{}, err
	}
	others.End(due.Lease)
	wakeups.End(due.Lease)
	if own.End(due.Lease) {
		taken.Next = time.Nanosecond
	}
	return taken, nil
}

// scanLeased reads a row that leaseDue returns. A damaged row is no error, since
// that would keep its neighbours from running.
func scanLeased(rows pgx.Rows, token pg.ID) (*task.Pending, error) {
	p := &task.Pending{State: schema.Running, Token: token}
	m := &p.Message
	var envelope []byte
	var sequence int64
	var storedAt pgtype.Timestamptz
	err := rows.Scan(append([]any{&p.ID, &p.Aside, &p.Scope, &p.Key, &p.Hop, &m.Subject, &envelope, &m.Payload, &m.Stream,
		&sequence, &storedAt, &p.Cancelled}, p.Targets()...)...)
	m.Sequence, m.StoredAt = uint64(sequence), storedAt.Time
	p.Unreadable = m.OpenEnvelope(envelope)
	return p, err
}
