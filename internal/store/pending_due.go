package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// maxTakenBytes bounds the messages of one TakeDue, but for the last.
const maxTakenBytes = 16 << 20

// Due says which tasks to take.
type Due struct {
	Consumer string
	Subjects string // a regular expression
	// Orphaned is how long a task on another subject must be overdue.
	Orphaned time.Duration
	Lease    time.Duration
	Limit    int
	// Suspect is the number of crashes from which a run is counted only when
	// it starts, by Charge, since it may first have to wait for others.
	Suspect int
	// Running is the taker's own tasks. It knows that they have not crashed, even
	// if an outage has let their leases lapse.
	Running []ID
	// From is the last Taken.From, and passes over the tasks that were due earlier.
	From time.Time
	// Rewind works out Taken.From afresh.
	Rewind bool
}

// Taken is what TakeDue found.
type Taken struct {
	Rows []*Pending
	// Next is how soon another task is due, or 0 if none is.
	Next time.Duration
	// From is a time before which no task on the taker's subjects is due, unless
	// its transaction took unusually long to commit.
	From time.Time
	// NextWakeup, if HasWakeups, is how soon the consumer's first wakeup is due.
	HasWakeups bool
	NextWakeup time.Duration
}

const (
	// dueForTaker has the consumer in $1, the subjects in $2 and the earliest time in $3.
	dueForTaker = `consumer = $1::text AND due_at BETWEEN coalesce($3::timestamptz, '-infinity') AND now()
		AND envelope IS NOT NULL AND subject ~ $2::text`
	dueColumns = `id, crashes, due_at, octet_length(envelope) + coalesce(octet_length(payload), 0) AS size`

	// leaseDue goes on from a WITH that has locked the rows in candidates. It has the
	// limit in $4, the token in $5, the lease in $6, Due.Suspect in $7 and the bytes in $8.
	leaseDue = `due AS MATERIALIZED (SELECT id, crashes FROM (
			SELECT id, crashes, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before FROM candidates LIMIT $4::int) c
			WHERE before < $8::bigint)
		UPDATE {schema}.pending p SET state = 'running', token = $5::uuid, due_at = clock_timestamp() + $6::interval,
			crashes = p.crashes + (p.crashes < $7::int)::int, waits = NULL, updated_at = now()
		WHERE p.id = ANY (ARRAY(SELECT id FROM due))
		RETURNING p.id, p.aside, p.scope, p.key, p.hop, p.subject, p.envelope, p.payload, p.stream, p.stream_seq, p.stored_at,
			coalesce((SELECT cancelled FROM {schema}.keys WHERE id = p.id), ''), 			` + progressColumns + `, (SELECT crashes FROM due WHERE due.id = p.id)`
)

// TakeDue leases the tasks that are due, lapsed leases among them.
func (s *Store) TakeDue(ctx context.Context, due Due) (taken Taken, err error) {
	token, searchFrom := NewToken(), due.From
	if due.Rewind {
		searchFrom = time.Time{}
	}
	err = s.do(ctx, func(b *Batch) {
		each(b.queue(`WITH own AS (
				SELECT `+dueColumns+` FROM {schema}.pending WHERE `+dueForTaker+` AND id <> ALL ($9::uuid[])
				ORDER BY due_at LIMIT $4::int FOR UPDATE SKIP LOCKED),
			orphaned AS (
				SELECT `+dueColumns+` FROM {schema}.pending
				WHERE consumer = $1::text AND due_at < now() - $10::interval AND envelope IS NOT NULL AND subject !~ $2::text AND id <> ALL ($9::uuid[])
				ORDER BY due_at LIMIT $4::int FOR UPDATE SKIP LOCKED),
			candidates AS (SELECT * FROM own UNION ALL SELECT * FROM orphaned), `+leaseDue,
			due.Consumer, due.Subjects, timeArg(due.From), due.Limit, token.arg(), due.Lease, due.Suspect, maxTakenBytes,
			idArgs(due.Running), due.Orphaned),
			func(rows pgx.Rows) error {
				p, err := scanLeased(rows, token)
				taken.Rows = append(taken.Rows, p)
				return err
			})
		b.queue(`SELECT least(now() - interval '2 s', (SELECT due_at FROM {schema}.pending WHERE `+dueForTaker+` ORDER BY due_at LIMIT 1)),
			(SELECT coalesce(min(due_at) - now(), '0') FROM {schema}.pending WHERE consumer = $1::text AND due_at > now()),
			(SELECT min(due_at) - now() FROM {schema}.wakeups WHERE consumer = $1::text)`,
			due.Consumer, due.Subjects, timeArg(searchFrom)).
			QueryRow(func(row pgx.Row) error {
				var wakeup *time.Duration
				err := row.Scan(&taken.From, &taken.Next, &wakeup)
				if wakeup != nil {
					taken.HasWakeups, taken.NextWakeup = true, *wakeup
				}
				return err
			})
	})
	if err != nil {
		return Taken{}, err
	}
	return taken, nil
}

// scanLeased reads a row that leaseDue returns. A damaged row is no error, since
// that would keep its neighbours from running.
func scanLeased(rows pgx.Rows, token ID) (*Pending, error) {
	p := &Pending{State: Running, Token: token}
	m := &p.Message
	var envelope []byte
	var sequence int64
	var storedAt pgtype.Timestamptz
	err := rows.Scan(append([]any{&p.ID, &p.Aside, &p.Scope, &p.Key, &p.Hop, &m.Subject, &envelope, &m.Payload, &m.Stream,
		&sequence, &storedAt, &p.Cancelled}, p.targets()...)...)
	m.Sequence, m.StoredAt = uint64(sequence), storedAt.Time
	p.Unreadable = m.openEnvelope(envelope)
	return p, err
}
