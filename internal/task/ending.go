package task

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// End is what the OnEnd hook is told.
type End struct {
	// Outcome is an Ending, "cancelled" or "dead".
	Outcome string
	Reason  string
	Result  []byte
	// Unread is empty if the task hands its key on, and its mailboxes with it.
	Unread []journal.Unread
}

// ErrCancelled is why a handler's context ends when its task is cancelled.
var ErrCancelled error = cancelledError{}

type cancelledError struct{}

func (cancelledError) Error() string { return "semel: the task was cancelled" }

// Is lets the ledger go on storing a call's answer, as it does when a lease is lost.
func (cancelledError) Is(target error) bool { return target == journal.ErrLeaseLost }

// heedCancel takes a key away from a task that has been cancelled and does not
// know it yet. Every commit comes after a claim, so such a task commits nothing.
func (t *task) heedCancel() {
	if !t.hasKey || t.key.Cancelled == "" || t.Request {
		return
	}
	t.cancelled = t.key.Cancelled
	if !t.mustEnd() {
		t.hasKey, t.decision = false, t.cancelling()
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
	if err := e.Undo(ctx, run); err != nil || t.cancelled == "" {
		return err
	}
	bounded, cancel = e.Borrow(ctx)
	defer cancel()
	if err := journal.FlagStandingCalls(bounded, e.DB, e.Name, t.Identity); err != nil {
		return journal.Interrupted(fmt.Errorf("note the calls that stand: %w", err))
	}
	return nil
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
	case t.run.expiry.hasPassed():
		return schema.Expired, t.expiry.reason()
	}
	return schema.Done, ""
}

// announceEndings calls OnEnd for the tasks whose keys are about to be finished.
func (tr *transaction) announceEndings(ctx context.Context) error {
	if tr.e.OnEnd == nil {
		return nil
	}
	for _, t := range tr.tasks {
		if t.run == nil {
			continue
		}
		ending, why := t.ending()
		end := End{Outcome: string(ending), Reason: why, Result: t.run.result}
		if ending == schema.Abandoned && t.cancelled != "" {
			end.Outcome = "cancelled"
		}
		if err := tr.onEnd(ctx, t, end); err != nil {
			return err
		}
	}
	return nil
}

func (tr *transaction) onEnd(ctx context.Context, t *task, end End) error {
	if tr.e.OnEnd == nil {
		return nil
	}
	if err := tr.readUnread(ctx); err != nil {
		return err
	}
	if t.run == nil || len(t.run.handoffs()) == 0 {
		end.Unread = tr.unread[t]
	}
	return tr.hook(semel.NewContext(ctx, t.Identity), "OnEnd", func(ctx context.Context, tx pgx.Tx) error {
		return tr.e.OnEnd(ctx, tx, t.Arrival, end)
	})
}

// readUnread reads the tasks' unread messages for OnEnd, once. Their keys are locked, so no
// more can come. It must be done before OnBegin, whose role may not be able to.
func (tr *transaction) readUnread(ctx context.Context) error {
	if tr.e.OnEnd == nil || tr.unread != nil {
		return nil
	}
	tr.unread = map[*task][]journal.Unread{}
	return tr.e.DB.Guest(tr.tx.Pgx()).Send(ctx, func(b *pg.Batch) {
		journal.ReadUnread(b, pg.ColumnOf(tr.tasks, func(t *task) semel.Identity { return t.Identity }), func(i int, m journal.Unread) {
			tr.unread[tr.tasks[i]] = append(tr.unread[tr.tasks[i]], m)
		})
	})
}

// handoffs lists the messages with which a run passes its own key on.
func (r *Run) handoffs() (hops []*message.Outgoing) {
	for _, row := range r.outgoing {
		if row.Identity.Key == r.Identity.Key {
			hops = append(hops, row)
		}
	}
	return hops
}
