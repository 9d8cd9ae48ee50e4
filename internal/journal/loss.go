package journal

import (
	"context"
	"errors"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/schema"
)

// Watch knows whether Postgres has lost commits.
type Watch interface {
	// Gap returns the time for which the records of a task may be lost, or nil if the
	// task and its root are younger than every loss. It returns ErrCallsStopped or ErrUnchecked if that is not known yet.
	Gap(ctx context.Context, task semel.Identity, storedAt time.Time) (*Gap, error)
	// Alarmed reports whether a loss waits for an operator. No call is made meanwhile.
	Alarmed() bool
}

const (
	lostRecord = "Postgres has lost commits, and the record of a call may have been among them"
	// stoppedFor is how soon a task whose call was stopped looks again.
	stoppedFor = 5 * time.Second
)

// doubtAfterLoss is asked before the ledger relies on a record that is missing, or
// that says that nothing has been done or settled. In a gap the call may have been
// made, so it becomes unknown. It returns nil if the record can be relied on.
func (c *call) doubtAfterLoss(ctx context.Context) error {
	if c.lossConsidered {
		return nil
	}
	gap, err := c.gap(ctx)
	if stop, ok := errors.AsType[*Stop](err); ok {
		return stop
	}
	if errors.Is(err, ErrCallsStopped) || errors.Is(err, ErrUnchecked) {
		return c.stoppedByLoss(err)
	}
	if err != nil {
		return c.interrupted("check for lost commits", err)
	}
	if gap == nil {
		return nil
	}
	doubt := Doubt{Record: &c.want, Gap: *gap, Timeout: c.Timeout, Why: lostRecord, ForeignTask: c.foreignTask()}
	if c.LookAlike != nil { // An undo has none.
		// An input on which Exact fails is never sent, so there is no call to resemble.
		if exact, err := c.exact(c.last); err == nil {
			doubt.Likeness, doubt.Window = LikenessID(c.Name, c.want.Scope, exact), c.LookAlike.Window
		}
	}
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	if c.run.Watch != nil && !c.inDoubt() && !c.isUnwinding() {
		if err := c.holdForNewMemo(ctx, *gap); err != nil {
			return err
		}
	}
	if err := doubtEffect(ctx, c.run.DB, doubt); err != nil {
		return c.interrupted("write the ledger", err)
	}
	c.lossConsidered = true
	return errChanged
}

// holdForNewMemo stops a task whose lost run may have got another value for a memo.
// That run may have made calls under other labels, which no lookup here would find.
func (c *call) holdForNewMemo(ctx context.Context, gap Gap) error {
	memo, err := unreviewedMemo(ctx, c.run.DB, c.run.Consumer, c.run.Caller.Identity, gap)
	if err != nil {
		return c.interrupted("read the task's memos", err)
	}
	if memo == "" {
		return nil
	}
	return &Stop{State: schema.Held, Reason: schema.ReasonUnclassified, Err: semel.Definite(c.errorf(
		"not called: Postgres has lost commits, and memo %s was made anew, so a lost run may have made other calls; "+
			"ask the provider what it has for this key, then redrive or discard the task", memo))}
}

// ErrCallsStopped says that a task must wait for a recovery.
var ErrCallsStopped = errors.New("Postgres has lost commits, and calls are stopped until `semel recover`") //nolint:staticcheck // It is a name.

// ErrUnchecked says that a task must wait until Postgres can be compared with its mirror.
var ErrUnchecked = errors.New("calls are stopped until the stream SEMEL_BEATS in NATS answers, and shows whether Postgres has lost commits")

func (c *call) gap(ctx context.Context) (*Gap, error) {
	if c.run.Watch == nil {
		return c.gapOnRecord(ctx)
	}
	return c.run.Watch.Gap(ctx, c.run.Caller.Identity, c.run.Caller.StoredAt)
}

func (c *call) stopAfterLoss() error {
	if c.run.Watch == nil || !c.run.Watch.Alarmed() {
		return nil
	}
	return c.stoppedByLoss(ErrCallsStopped)
}

func (c *call) stoppedByLoss(why error) error {
	err := semel.Definite(c.errorf("not called: %w", why))
	if c.inDoubt() {
		err = semel.Unknown(c.errorf("%w, and not sent again: %w", ErrUnknown, why))
	}
	return &Stop{State: schema.Retrying, Reason: schema.ReasonEffectPaused, Wait: stoppedFor, Err: err}
}
