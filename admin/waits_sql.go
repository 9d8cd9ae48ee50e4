package admin

import (
	"context"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// awaitedRecord is an open wait of a task, with one of the things that it lacks.
type awaitedRecord struct {
	Task, Wait pg.ID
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

// readAwaited reads what tasks are parked on, up to limit rows for each. Children
// come last, so that a thousand of them hide no signal, and of those the first
// are the ones that need a person. A wait that a worker is about to end is left out.
func readAwaited(ctx context.Context, db *pg.DB, tasks []pg.ID, limit int) ([]awaitedRecord, error) {
	return pg.Collect[awaitedRecord](ctx, db, `SELECT p.id, lacking.* FROM {schema}.task_pending p, LATERAL (
			SELECT w.id, w.kind, w.name, w.created_at, w.deadline, count(a.child) OVER (PARTITION BY w.id),
				coalesce(a.name, ''), coalesce(a.child, ''),
				coalesce(c.consumer, ''), coalesce(c.state, ''), coalesce(c.reason, '')
			FROM {schema}.journal_waits w
			LEFT JOIN LATERAL (SELECT name, child FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open' OFFSET 0) a ON true
			LEFT JOIN LATERAL (SELECT consumer, `+schema.TaskState+` AS state, reason, `+schema.NeedsPerson+` AS stuck FROM {schema}.task_pending
				WHERE key = a.child AND scope = w.scope ORDER BY aside, stuck DESC LIMIT 1) c ON true
			WHERE w.id = ANY (p.waits) AND (`+journal.WaitCanEnd+`) IS NOT TRUE
			ORDER BY a.child IS NOT NULL, c.stuck IS NOT TRUE, w.created_at, a.name LIMIT $2::int) lacking
		WHERE p.id = ANY ($1::uuid[])`, pg.IDArgs(tasks), limit)
}

// stepRecord is a row of waits.
type stepRecord struct {
	Consumer, Hop, Kind, Name string
	CreatedAt                 time.Time
	Deadline, EndedAt         *time.Time
	Winner                    string
}

// receiptRecord is a row of receipts.
type receiptRecord struct {
	At                          time.Time
	Kind, Name, Receipt, Detail string
}

// waitHistory reads the newest of a key's waits, and of the signals and cancels
// that were sent to it, up to limit of each. Steps that only send a message are
// left out, since the message shows.
func waitHistory(ctx context.Context, db *pg.DB, scope, key string, limit int) ([]stepRecord, []receiptRecord, error) {
	steps, err := pg.Collect[stepRecord](ctx, db, `SELECT consumer, hop, kind, name, created_at, deadline, ended_at, coalesce(winner, '')
		FROM {schema}.journal_waits WHERE key = $1::text AND scope = $2::text AND kind NOT IN ('start', 'emit')
		ORDER BY created_at + interval '0' DESC LIMIT $3::int`, key, scope, limit)
	if err != nil {
		return nil, nil, err
	}
	receipts, err := pg.Collect[receiptRecord](ctx, db, `SELECT at, kind, name, receipt, detail FROM {schema}.task_receipts
		WHERE key = $1::text AND scope = $2::text ORDER BY seq + 0 DESC LIMIT $3::int`, key, scope, limit)
	return steps, receipts, err
}
