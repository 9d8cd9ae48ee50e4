package task

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// End is what the OnEnd hook is told.
type End struct {
	// Outcome is an Ending, "cancelled" or "dead".
	Outcome string
	Reason  string
	Result  []byte
}

// ErrCancelled is why a handler's context ends when its task is cancelled.
var ErrCancelled error = cancelledError{}

type cancelledError struct{}

func (cancelledError) Error() string { return "semel: the task was cancelled" }

// Is lets the ledger go on storing a call's answer, as it does when a lease is lost.
func (cancelledError) Is(target error) bool { return target == journal.ErrLeaseLost }

// heedCancel takes a key away from a task that has been cancelled and does not
// know it yet. Every commit comes after a claim, so such a task commits nothing.
func (s *seat) heedCancel() {
	if !s.hasKey || s.key.Cancelled == "" || s.Request {
		return
	}
	s.cancelled = s.key.Cancelled
	if !s.mustEnd() {
		s.hasKey, s.decision = false, s.cancelling()
	}
}

func (t *task) cancelling() *Decision {
	return &Decision{Next: Retry, Reason: schema.ReasonAbandoning, Err: fmt.Errorf("cancelled: %s", t.cancelled)}
}

// wrapUp takes the place of the handler of a task that is being given up.
func (e *Engine) wrapUp(ctx context.Context, run *Run) error {
	t := run.task
	if t.progress.Discarding {
		return nil
	}
	bounded, cancel := e.Borrow(ctx)
	err := e.DB.In(bounded, nil, func(g pg.Guest) error {
		holder := journal.Holder{Lease: t.lease.Lease, Identity: t.Identity}
		return cancelChildren(bounded, g, holder, "its parent was abandoned")
	})
	cancel()
	if err != nil {
		return journal.Interrupted(fmt.Errorf("cancel the task's children: %w", err))
	}
	announceWakeups(e.DB.Schema())
	return e.Undo(ctx, run)
}

// ending is how a task that has run finishes its key, and why if it is not done.
func (t *task) ending() (ending schema.Ending, why string) {
	switch {
	case t.progress.Discarding:
		return schema.Discarded, t.progress.Error
	case t.progress.Abandoning && t.cancelled != "":
		return schema.Abandoned, t.cancelled
	case t.progress.Abandoning:
		return schema.Abandoned, t.progress.Error
	}
	return schema.Done, ""
}

// announceEndings calls OnEnd for the tasks whose keys are about to be finished.
func (s *session) announceEndings(ctx context.Context) error {
	if s.e.OnEnd == nil {
		return nil
	}
	for _, seat := range s.seats {
		if seat.run == nil {
			continue
		}
		ending, why := seat.ending()
		end := End{Outcome: string(ending), Reason: why, Result: seat.run.result}
		if ending == schema.Abandoned && seat.cancelled != "" {
			end.Outcome = "cancelled"
		}
		if err := s.onEnd(ctx, seat, end); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) onEnd(ctx context.Context, seat *seat, end End) error {
	if s.e.OnEnd == nil {
		return nil
	}
	return s.hook(semel.NewContext(ctx, seat.Identity), "OnEnd", func(ctx context.Context, tx pgx.Tx) error {
		return s.e.OnEnd(ctx, tx, seat.Arrival, end)
	})
}

// handoffs lists the hops to which a run passes its own key.
func (r *Run) handoffs() (hops []string) {
	for _, row := range r.outgoing {
		if row.Identity.Key == r.Identity.Key {
			hops = append(hops, row.Identity.Hop)
		}
	}
	return hops
}
