package tasks

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/task"
)

// The most that a mailbox holds unread.
const (
	maxUnread      = 1000
	maxUnreadBytes = 16 << 20
)

// ErrMailboxFull means that a mailbox has 1,000 unread messages, or would have over 16 MiB
// of them. Nothing was sent, and the transaction is still usable. Try again later.
var ErrMailboxFull = errors.New("the mailbox is full")

// Unread is a message of a mailbox that no task has taken.
type Unread struct {
	Mailbox string          `json:"mailbox"`
	ID      string          `json:"id"`
	Payload json.RawMessage `json:"payload"`
}

// Send adds a message to the key's mailbox of this name, for await.Next to return. The
// message's id is required, and tells a retry from a new message: one that the mailbox
// has had gives [Duplicate] or [Conflict]. The payload, the transaction and the other
// receipts are as for [Client.Signal].
//
// Send waits for a transaction in which the task is committing, and the task waits for tx.
// A task cannot send to its own key.
func (c *Client) Send(ctx context.Context, tx pgx.Tx, key, name, messageID string, payload any) (Receipt, error) {
	if err := journal.CheckMailbox(name); err != nil {
		return Receipt{}, badSignal(key, name, err)
	}
	if task.Commits(ctx, semel.FromContext(ctx).Scope, key) {
		return Receipt{}, semel.Permanent(fmt.Errorf("semel: the task with key %q cannot send to its own mailbox", key))
	}
	return c.give(ctx, tx, journal.ChannelMailbox, key, name, messageID, payload)
}
