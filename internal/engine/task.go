package engine

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/store"
)

// Outcome is what became of a task. Postgres holds the task or its result
// after those for which Stored is true.
type Outcome string

// The outcomes.
const (
	// Unavailable means that Postgres could not be used. Nothing is known.
	Unavailable Outcome = "unavailable"
	// Busy means that the key is claimed elsewhere, perhaps for this same message.
	Busy Outcome = "busy"
	// Failed means that a request was rolled back. Only its caller can retry it.
	Failed Outcome = "failed"
	// Done means that this run finished the key.
	Done Outcome = "done"
	// Duplicate means that the key was already finished.
	Duplicate Outcome = "duplicate"
	// Conflict means that the key belongs to other content.
	Conflict Outcome = "conflict"
	// Parked means that the task is in pending.
	Parked Outcome = "parked"
)

// Stored reports whether the task's message may be acked.
func (o Outcome) Stored() bool { return o == Done || o == Duplicate || o == Conflict || o == Parked }

// Task is one arrival of a key: a message, a due row or a request.
type Task struct {
	Identity    semel.Identity
	Fingerprint []byte
	Message     store.Message
	// Request is set if a caller waits for the task. Its failures are not
	// parked but returned, and of Message only the trace header is read.
	Request bool
	// Deliveries is how often the broker has sent the message.
	Deliveries int
	// Malformed says why the payload is not JSON, for handlers that care.
	Malformed error

	// Outcome and the fields below it are set by Process.
	Outcome Outcome
	// Ending and Result are set for Done and Duplicate.
	Ending store.Ending
	Result []byte
	// State, Reason and DueIn are set for Parked.
	State  store.State
	Reason store.Reason
	DueIn  time.Duration
	// Err is the cause of any other outcome.
	Err error

	id       store.ID
	progress store.Progress
	span     trace.Span
	twins    []*Task // copies in the same batch, which share this task's claim

	token     store.ID    // the lease that it has or asks for
	leased    bool        // the lease is committed
	over      store.ID    // the token of the row that a write may replace
	wasAside  store.Lease // the row it came from, if that held no key
	verdict   *Park       // what to write in place of running the handler
	run       *Run        // the handler's run in the open transaction
	announced bool        // the pending row was written by this task
}

// Attempt is the number of the task's current attempt, from 1.
func (t *Task) Attempt() int { return t.progress.Attempts + 1 }

// Abandoning reports whether the task is to be undone, not run.
func (t *Task) Abandoning() bool { return t.progress.Abandoning }

// Alone reports whether the task must be processed in a batch of its own.
func (t *Task) Alone() bool {
	return t.leased || t.verdict != nil || !t.wasAside.ID.IsZero() || t.Deliveries >= suspectDeliveries
}

// Error is the outcome of a request as an error: nil for Done, and for a
// duplicate of a task that was done.
func (t *Task) Error() error {
	err := t.Err
	switch t.Outcome {
	case Done, Duplicate:
		if t.Ending == store.Done {
			return nil
		}
		err = fmt.Errorf("%w: it was %s", semel.ErrGivenUp, t.Ending)
	case Failed:
		return err
	case Busy:
		err = semel.ErrRunning
	case Conflict:
		err = semel.ErrConflict
	case Parked:
		err = fmt.Errorf("%w: it is %s (%s)", semel.ErrParked, t.State, t.Reason)
	}
	return fmt.Errorf("semel: key %q: %w", t.Identity.Key, err)
}

// Handler is the user's code. One of Short, Batch and Long is set.
type Handler struct {
	// Route names the handler in telemetry.
	Route string
	// Short is called for each fresh task of a batch, in one transaction.
	Short func(ctx context.Context, tx pgx.Tx, run *Run) error
	// Batch is called once, with all of them.
	Batch func(ctx context.Context, tx pgx.Tx, runs []*Run) error
	// Long is called under a lease, with no transaction until it asks for one.
	Long func(ctx context.Context, run *Run) error
	// Timeout, if set, bounds one call, or one batch of calls.
	Timeout time.Duration

	// contended is when, in Unix nanoseconds, two batches last met on a lock.
	contended atomic.Int64
}
