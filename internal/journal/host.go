package journal

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/progress"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
	"github.com/semel/semel/internal/telemetry"
)

// Host is what the ledger needs from the process that it runs in.
type Host interface {
	// Borrow waits for a share of the pool. The context that it returns bounds one
	// round trip, and does not end with ctx.
	Borrow(ctx context.Context) (context.Context, context.CancelFunc)
	// Contain calls the user's code, and returns a panic in it as an error.
	Contain(fn func() error) error
	// Backoff is the wait after the given attempt has failed.
	Backoff(attempt int) time.Duration
	// MadeDue says that parked tasks have been made due.
	MadeDue()
	// Transact runs body in a transaction, and commits it with the statements of closing. An
	// error that is no *Stop means that it was rolled back.
	Transact(ctx context.Context, body func(context.Context, pgx.Tx) error, closing func(*pg.Batch)) error
}

// Ledger is one consumer's access to effects and memos.
type Ledger struct {
	Host
	DB        *pg.DB
	Telemetry *telemetry.Telemetry
	Logger    *slog.Logger
	Consumer  string
	// LeaseLength is how far an intent extends its task's lease.
	LeaseLength time.Duration
	// Pauses is what operators have paused.
	Pauses *pause.View
	// Lanes is how many tasks the process runs at once.
	Lanes int
	// AttemptsPerStep counts a task's attempts from its last recorded step. See Run.RenewsAttempts.
	AttemptsPerStep bool
	// Effects is a worker's []effect.Declared, a type that this package cannot name. It is nil elsewhere.
	Effects any
	// Watch is set in a worker, which can tell when Postgres has lost commits.
	Watch Watch

	recent       recent
	losses       atomic.Pointer[lossReading]
	reported     reportedTopics
	permitQueues permitQueues
	lines        lines
	writes       pg.Gatherer[*write]
}

// Caller is the task on whose behalf a run uses the ledger. A program with no
// worker sets only Upkeep.
type Caller struct {
	Identity semel.Identity
	Lease    schema.Lease
	// Subject is that of the task's message.
	Subject string
	// StoredAt is when the broker stored the task's message.
	StoredAt time.Time
	// Unrecorded is set if the ledger had nothing for the task's key when it got its lease.
	Unrecorded bool
	// Request is the fingerprint of a request, whose key is free for other content once it has failed.
	Request []byte
	// AfterFailure is set if the last run failed, rather than waited or was cut short.
	AfterFailure bool
	// Exhausted is set if the task has no attempt left for another call.
	Exhausted bool
	// Stopping, if set, reports a shutdown, which the end of a lost lease would hide.
	Stopping func() bool
	// Ended, if set, reports whether Semel has ended the handler's context. Without it, a
	// step that was cancelled is always tried again.
	Ended func() bool
	// Upkeep, if set, is called on each use.
	Upkeep func(ctx context.Context)
	// Refusal, if set, is asked before a new call or a new memo is started. Its
	// error goes to the handler, and blocks nothing else. Replays, undos and the
	// settling of earlier calls go on.
	Refusal func(ctx context.Context) error
	// OwnHopOnly keeps Abandon from the effects of the key's other hops.
	OwnHopOnly bool
	// Progress is nil unless the run may write some.
	Progress *progress.Writer
}

// Stop is the error by which the ledger tells its host that the task cannot go
// on now.
type Stop struct {
	// State is Retrying or Held.
	State  schema.State
	Reason schema.Reason
	Err    error
	// Wait is the time until a retrying task is due.
	Wait time.Duration
	// Spend counts the run as an attempt.
	Spend bool
	// Effect is the record, as it was read, that a held task waits for.
	Effect *Effect
	// Line is the limit in whose line the task is to wait.
	Line LimitID
	// PausedEffect is the effect that an operator has paused, if the task is to wait for that.
	PausedEffect string

	// postpones is set if the steps that are under way may finish, and be recorded.
	postpones bool
}

func (s *Stop) Error() string { return s.Err.Error() }
func (s *Stop) Unwrap() error { return s.Err }

// Interrupted asks for another run soon, after a failure that was not the task's.
func Interrupted(err error) *Stop {
	return &Stop{State: schema.Retrying, Reason: schema.ReasonInterrupted, Err: err}
}

var (
	// ErrUnreached says that a run passed by an effect that is still open.
	ErrUnreached = errors.New("an effect of an earlier run is unknown or held, and this run did not call it under the same name and label")
	// ErrLeaseLost is why a handler's context ends when its task may be, or has
	// been, taken over.
	ErrLeaseLost = errors.New("semel: the task's lease was lost")
)
