package broker

import (
	"context"
	"sync"

	"github.com/nats-io/nats.go"
)

// Replies is a subject of its own, on which workers answer one task.
type Replies struct {
	conn     *nats.Conn
	sub      *nats.Subscription
	messages chan *nats.Msg
	closed   chan struct{}
}

// AwaitReplies subscribes until Close. The client's own synchronous subscription
// would allocate room for 65,536 messages, which is half a megabyte for each caller.
func AwaitReplies(conn *nats.Conn) (r *Replies, err error) {
	const mostUnread = 64 // Each consumer of the subject answers each copy of the task.
	r = &Replies{conn: conn, messages: make(chan *nats.Msg, mostUnread), closed: make(chan struct{})}
	if r.sub, err = conn.ChanSubscribe(conn.NewInbox(), r.messages); err != nil {
		return nil, err
	}
	noteClosed := sync.OnceFunc(func() { close(r.closed) }) // The subscription and its connection may close at once.
	r.sub.SetClosedHandler(func(string) { noteClosed() })
	return r, nil
}

// Subject is where a worker is to answer.
func (r *Replies) Subject() string { return r.sub.Subject }

// Next waits for a reply. Call it once the stream has acked the task: if the server has refused
// the subscription, it has said so by then.
func (r *Replies) Next(ctx context.Context) (*nats.Msg, error) {
	if err := denied(r.conn, r.Subject()); err != nil {
		return nil, err
	}
	select {
	case reply := <-r.messages:
		return reply, nil
	case <-r.closed:
		return nil, nats.ErrConnectionClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Close ends the subscription.
func (r *Replies) Close() { _ = r.sub.Unsubscribe() } // It fails only if it is gone already.
