package task

import (
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Arrival is one coming of a key: a message, a due row or a request. It does not
// change once it has been given to the engine.
type Arrival struct {
	Identity    semel.Identity
	Fingerprint []byte
	// Sent is set for an HTTP request, whose Fingerprint is that of its content.
	Sent    *Sent
	Message schema.Message
	// Deliveries is how often the broker has sent the message.
	Deliveries int
	// Malformed says why the payload is not JSON, for handlers that care.
	Malformed error
	// Request is set if a caller waits for the task. Its failures are not
	// parked but returned, and of Message only the trace header is read.
	Request bool
	// TakenBy is a consumer that may have run the message, before this one had a handler for it.
	TakenBy string
	// MayBeLost is set if it may have run in commits that Postgres has lost.
	MayBeLost bool
	// Queued is set if it comes from a row that does not hold its key.
	Queued *Queued

	// row is the due row that it comes from. Its lease is the arrival's.
	row *Pending
	// refusal is what becomes of an arrival that no handler can take.
	refusal *Decision
}

// Alone reports whether the arrival cannot share a transaction with others.
func (a *Arrival) Alone() bool { return a.row != nil || a.refusal != nil || a.mayHaveCrashed() }

// Resumed reports whether the task has been parked before.
func (a *Arrival) Resumed() bool { return a.row != nil }

// Refused reports whether the arrival is known to be for no handler.
func (a *Arrival) Refused() bool { return a.refusal != nil }

// holdsKey reports whether the arrival is a due row that has its key's id.
func (a *Arrival) holdsKey() bool { return a.row != nil && !a.row.Aside }

// Refuse marks a message that has no usable key. It is set aside, as dead.
func (a *Arrival) Refuse(err error) {
	reason := schema.ReasonInvalidKey
	if errors.Is(err, semel.ErrNoKey) {
		reason = schema.ReasonNoKey
	}
	a.Identity = semel.Identity{Scope: a.Identity.Scope}
	if (semel.Identity{Key: "-", Scope: a.Identity.Scope}).Validate() != nil {
		a.Identity.Scope = ""
	}
	a.refusal = &Decision{Next: Dead, Reason: reason, Err: err, aside: true}
}

// Unhandled marks a task for a copy of the worker that has a handler for it. A
// new message is set aside, since only that handler knows its fingerprint. A
// task comes back to a copy without one only after the grace period.
func (a *Arrival) Unhandled() {
	a.refusal = &Decision{Next: Retry, Reason: schema.ReasonNoHandler, aside: !a.holdsKey(),
		Err: fmt.Errorf("no handler takes the subject %q", a.Message.Subject)}
	if a.row != nil && a.row.Reason == schema.ReasonNoHandler {
		a.refusal.Next = Dead
	}
}

// Outcome is what became of an arrival.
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

// Stored reports whether Postgres holds the task or its result, so that its
// message may be acked.
func (o Outcome) Stored() bool { return o == Done || o == Duplicate || o == Conflict || o == Parked }

// Result is an arrival's outcome, with its details.
type Result struct {
	Outcome Outcome
	// Ending and Value are set for Done and Duplicate.
	Ending schema.Ending
	Value  []byte
	// State, Reason and DueIn are set for Parked.
	State  schema.State
	Reason schema.Reason
	DueIn  time.Duration
	// Err is the cause of any other outcome.
	Err error

	// recorded is set if this arrival wrote the task's row.
	recorded bool
}

// label is the outcome as metrics and spans have it.
func (r Result) label() string {
	if r.Outcome == Done && r.Ending == schema.Expired {
		return string(r.Ending)
	}
	return string(r.Outcome)
}

// Erased reports whether the key is done, and its result has been erased.
func (r Result) Erased() bool { return r.Outcome == Duplicate && schema.IsErased(r.Value) }

// ErrorFor is the result of a request as an error: nil for Done, and for a
// duplicate of a task that was done.
func (r Result) ErrorFor(key string) error {
	err := r.Err
	switch r.Outcome {
	case Done, Duplicate:
		switch {
		case r.Erased():
			err = semel.ErrErased
		case r.Ending == schema.Done:
			return nil
		case r.Ending == schema.Expired:
			err = semel.ErrExpired
		default:
			err = fmt.Errorf("%w: it was %s", semel.ErrGivenUp, r.Ending)
		}
	case Failed:
		return err
	case Busy:
		err = semel.ErrRunning
	case Conflict:
		err = semel.ErrConflict
	case Parked:
		err = fmt.Errorf("%w: it is %s (%s)", semel.ErrParked, r.State, r.Reason)
	}
	return fmt.Errorf("semel: key %q: %w", key, err)
}

// task is an arrival on its way through the engine.
type task struct {
	*Arrival
	handler *Handler
	id      pg.ID
	span    trace.Span
	// report is told the result, once.
	report func(Result)
	// copies is the copies of the message, in the same group, that share its claim.
	copies []*task
	// late is set if it has the key of an earlier task of its group, and cannot share that one's claim.
	late bool

	// step is what is done for it next. ran is the long run that finish commits, and
	// decided what record writes.
	step    step
	ran     *Run
	decided Decision
	claimed
	piped piped

	// progress is what the task had been through when it got its key.
	progress Progress
	// token is that of the lease which the task has or asks for.
	token pg.ID
	// lease is nil until the lease is committed.
	lease *lease
	// unrecorded is set if the ledger had nothing for the key when the lease was taken.
	unrecorded bool
	// cancelled is the reason, once the task is known to be cancelled.
	cancelled string
	expiry    *taskExpiry
}

// claimed is a task's part in its latest transaction. None of it counts unless that commits.
type claimed struct {
	key Claim
	// hasKey is set if the task may act on its key.
	hasKey bool
	// replaces is the token of the row in task_pending that the task may write over.
	replaces pg.ID

	// At most one of these is set. A run finishes the key, and a decision parks the task.
	run      *Run
	decision *Decision

	result Result
}

// attempt is the number of the task's current attempt, from 1.
func (t *task) attempt() int { return t.progress.Attempts + 1 }

// mustEnd reports whether the task is being given up, so that its handler must not run.
// Only a task that has its key knows that.
func (t *task) mustEnd() bool { return t.progress.Abandoning || t.progress.Discarding }

// runsLong reports whether the task's code runs outside a transaction.
func (t *task) runsLong() bool { return t.handler.Long != nil || t.mustEnd() }
