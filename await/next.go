package await

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
)

// Next returns the next message of the task's mailbox of this name. Call it in a loop: each
// message is taken once, in the order in which they were sent, and every later run gets the
// same ones. Messages are sent with tasks.Client.Send or `semel send`.
//
// The timeout counts from when the task first came to this call, and 0 means none. After
// [ErrTimeout] the mailbox stays open, and the next call waits afresh.
//
// A payload is decoded as that of a [Signal] is. A message that does not decode is
// dropped, and the wait goes on. Only one branch may read a mailbox at a time.
func Next[T any](ctx context.Context, name string, timeout time.Duration) (T, error) {
	var message T
	run, err := runFrom(ctx)
	if err != nil {
		return message, err
	}
	mailbox := OnSignal(name, &message).entry()
	runners := []journal.Runner{mailbox.Runner}
	if timeout != 0 {
		runners = append(runners, journal.Runner{After: timeout})
	}
	payload, err := run.Waits.Next(ctx, name, runners)
	if err != nil {
		return message, err
	}
	if err := mailbox.deliver(payload); err != nil {
		return message, semel.Permanent(fmt.Errorf("semel: a message of mailbox %q was taken by an earlier run, and no longer decodes: %w", name, err))
	}
	return message, nil
}
