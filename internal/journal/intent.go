package journal

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
)

// intend makes the record this caller's to call, and returns the call's deadline.
func (c *call) intend(ctx context.Context, s sending, turn *turn) (time.Time, error) {
	intent := c.newIntent(s.record)
	if err := c.guard(ctx, intent, s.resend); err != nil {
		return time.Time{}, err
	}
	if err := c.commitIntent(ctx, intent); err != nil {
		return time.Time{}, err
	}
	startAt := time.Now()
	if !s.resend { // A resend must land inside the provider's window.
		startAt = turn.afterIntent(ctx)
	}
	recorded := c.makeUpForSlowCommit(ctx, intent, startAt)
	time.Sleep(time.Until(startAt))
	deadlines := []time.Time{recorded, time.Now().Add(c.Timeout)}
	if s.resend {
		deadlines = append(deadlines, s.readAt.Add(c.windowLeft(s.record)))
	}
	return slices.MinFunc(deadlines, time.Time.Compare), nil
}

func (c *call) newIntent(r *Effect) *Intent {
	r.Consumer, r.Hop, r.Undoable, r.Inside = c.want.Consumer, c.want.Hop, c.want.Undoable, c.want.Inside
	return &Intent{
		Record: r, Token: c.run.newToken(), Timeout: c.Timeout, Resembles: r.Resembles,
		Lease: c.run.Caller.Lease, ForeignTask: c.foreignTask(), Unread: c.unread,
	}
}

// commitIntent returns errChanged if the record is not this caller's to call.
func (c *call) commitIntent(ctx context.Context, intent *Intent) error {
	err := c.run.putIntent(ctx, intent)
	switch {
	case pg.Code(err) == pg.CodeLeaseLost:
		return c.interrupted("not called", ErrLeaseLost)
	case errors.Is(err, errNotStored):
		return c.interrupted("not called", err)
	case err != nil:
		c.withdraw(ctx, intent, err)
		return c.interrupted("commit the intent", err)
	case intent.State != EffectCalling:
		return errChanged
	}
	return nil
}

// withdraw says of an intent that may have committed that no call follows it.
func (c *call) withdraw(ctx context.Context, intent *Intent, cause error) {
	if pg.NotCommitted(cause) {
		return
	}
	back := Change{ID: intent.Record.ID, Token: intent.Token, To: EffectFailed, Error: "not called: " + cause.Error()}
	if c.inDoubt() {
		back.To = EffectUnknown
	}
	_, _ = c.record(ctx, back) // Failing that, it counts as unknown.
}

// makeUpForSlowCommit moves the recorded deadline if the intent's commit, and the
// wait until startAt, take more than a twentieth of the call's time. The new one allows for a commit
// that is twice as slow. If it cannot be moved, the old one stands.
func (c *call) makeUpForSlowCommit(ctx context.Context, intent *Intent, startAt time.Time) time.Time {
	deadline, allowed := intent.Deadline, c.Timeout
	for range 3 {
		left := min(time.Until(deadline), deadline.Sub(startAt))
		if left >= c.Timeout-c.Timeout/20 {
			break
		}
		took := allowed - left
		allowed = c.Timeout + 2*took
		token := c.run.newToken()
		bounded, cancel := c.run.Host.Borrow(ctx) // The intent has come after all that it follows from.
		later, err := postpone(bounded, c.run.DB, c.run.LeaseLength, intent, token, allowed)
		cancel()
		if err != nil || later.IsZero() {
			break
		}
		deadline, intent.Token = later, token
	}
	return deadline
}
