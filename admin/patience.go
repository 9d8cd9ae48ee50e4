package admin

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// defaultPatience bounds a read, and each batch of an action.
	defaultPatience = time.Minute
	// selectionFactor gives an action that much more time to read all that its filter selects.
	selectionFactor = 10
)

// bounded keeps a server that has gone silent from holding the caller for ever.
// A caller that needs longer sets a deadline of its own.
func (a *Admin) bounded(ctx context.Context, factor time.Duration) (context.Context, context.CancelFunc) {
	if _, set := ctx.Deadline(); set {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, factor*a.patience)
}

var errNotConnected = errors.New("not connected to NATS")

// askBroker bounds a question that a page can do without. While the connection is down
// it asks nothing, since the client would keep the question until its deadline.
func (a *Admin) askBroker(ctx context.Context, ask func(context.Context) error) error {
	if conn := a.js.Conn(); !conn.IsConnected() {
		if cause := conn.LastError(); cause != nil {
			return fmt.Errorf("%w: %w", errNotConnected, cause)
		}
		return errNotConnected
	}
	ctx, cancel := context.WithTimeout(ctx, brokerWait)
	defer cancel()
	return ask(ctx)
}

func (a *Admin) pingBroker(ctx context.Context) error {
	return a.askBroker(ctx, func(ctx context.Context) error {
		_, err := a.js.AccountInfo(ctx)
		return err
	})
}
