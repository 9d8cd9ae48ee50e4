package store

import (
	"context"
	"time"
)

// AwaitedRecord is an open wait of a task, with one of the things that it lacks.
type AwaitedRecord struct {
	Task, Wait ID
	Kind, Name string
	Since      time.Time
	Deadline   *time.Time
	// OpenChildren counts the wait's children that have not ended, listed or not.
	OpenChildren int
	// Lacks names a signal, or the step that started the child with the key Child.
	// It is empty for a wait that lacks only time.
	Lacks, Child string
	// These describe the child's task, and are empty if it is not in pending.
	ChildConsumer, ChildState, ChildReason string
}

// Awaited reads what tasks are parked on, up to limit rows for each. Children
// come last, so that a thousand of them hide no signal, and of those the first
// are the ones that need a person. A wait that a worker is about to end is left out.
func (s *Store) Awaited(ctx context.Context, tasks []ID, limit int) ([]AwaitedRecord, error) {
	return collect[AwaitedRecord](ctx, s, `SELECT p.id, lacking.* FROM {schema}.pending p, LATERAL (
			SELECT w.id, w.kind, w.name, w.created_at, w.deadline, count(a.child) OVER (PARTITION BY w.id),
				coalesce(a.name, ''), coalesce(a.child, ''),
				coalesce(c.consumer, ''), coalesce(c.state, ''), coalesce(c.reason, '')
			FROM {schema}.waits w
			LEFT JOIN LATERAL (SELECT name, child FROM {schema}.answers WHERE id = ANY (w.answers) AND state = 'open' OFFSET 0) a ON true
			LEFT JOIN LATERAL (SELECT consumer, `+taskState+` AS state, reason, `+needsPerson+` AS stuck FROM {schema}.pending
				WHERE key = a.child AND scope = w.scope ORDER BY aside, stuck DESC LIMIT 1) c ON true
			WHERE w.id = ANY (p.waits) AND (`+waitCanEnd+`) IS NOT TRUE
			ORDER BY a.child IS NOT NULL, c.stuck IS NOT TRUE, w.created_at, a.name LIMIT $2::int) lacking
		WHERE p.id = ANY ($1::uuid[])`, idArgs(tasks), limit)
}

// needsPerson is true for a row of pending that no worker will take up.
const needsPerson = `(due_at IS NULL AND state <> 'waiting')`

// parkedSince is when the age of the row v of pending starts. The time that a
// retrying task spent in a wait is left out, or each that wakes after three days
// would look stuck for three days.
const parkedSince = `CASE WHEN v.state <> 'retrying' THEN v.created_at
	WHEN v.reason IN ('woken', 'abandoning', 'discarding') THEN v.updated_at
	ELSE greatest(v.created_at, (SELECT max(w.ended_at) FROM {schema}.waits w WHERE w.key = v.key AND w.task = v.id)) END`

// StepRecord is a row of waits.
type StepRecord struct {
	Consumer, Hop, Kind, Name string
	CreatedAt                 time.Time
	Deadline, EndedAt         *time.Time
	Winner                    string
}

// ReceiptRecord is a row of receipts.
type ReceiptRecord struct {
	At                          time.Time
	Kind, Name, Receipt, Detail string
}

// WaitHistory reads the newest of a key's waits, and of the signals and cancels
// that were sent to it, up to limit of each. Steps that only send a message are
// left out, since the message shows.
func (s *Store) WaitHistory(ctx context.Context, scope, key string, limit int) ([]StepRecord, []ReceiptRecord, error) {
	steps, err := collect[StepRecord](ctx, s, `SELECT consumer, hop, kind, name, created_at, deadline, ended_at, coalesce(winner, '')
		FROM {schema}.waits WHERE key = $1::text AND scope = $2::text AND kind NOT IN ('start', 'emit')
		ORDER BY created_at + interval '0' DESC LIMIT $3::int`, key, scope, limit)
	if err != nil {
		return nil, nil, err
	}
	receipts, err := collect[ReceiptRecord](ctx, s, `SELECT at, kind, name, receipt, detail FROM {schema}.receipts
		WHERE key = $1::text AND scope = $2::text ORDER BY seq + 0 DESC LIMIT $3::int`, key, scope, limit)
	return steps, receipts, err
}

// BeginAction opens a transaction for an operator's action that is not made
// through a [View].
func (s *Store) BeginAction(ctx context.Context) (*Tx, error) {
	return s.Begin(ctx, s.own(time.Minute))
}
