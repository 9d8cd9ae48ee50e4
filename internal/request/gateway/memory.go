package gateway

import (
	"context"
	"io"

	"github.com/semel/semel/internal/request"
)

// What the gateway holds in memory. docs/mcp.md states these limits.
const (
	// maxMessage bounds one message.
	maxMessage = 32 << 20
	// maxRequests bounds the clients' messages together. Each request counts as
	// perRequest more, for its goroutines and buffers. What does not fit is refused.
	maxRequests, perRequest = 80 << 20, 32 << 10
	// maxConnections bounds the memory of HTTP connections, with the heads of their requests.
	maxConnections = 56 << 20
	// maxWork bounds the copies of arguments that are made to compare and store them.
	maxWork, workCopies = 56 << 20, 5
	// maxAnswers bounds the answers, with the copies that are made to store or replay them.
	maxAnswers, answerCopies = 32 << 20, 4

	// MaxInFlight is the sum of those, and of one message beyond them.
	MaxInFlight = maxRequests + maxConnections + maxWork + maxAnswers + maxMessage
)

// work waits until there is room to work on a call's arguments. That is soon,
// since those who have it wait for nothing but one round trip.
func (g *gateway) work(c *call) (release func()) {
	share := g.working.Share()
	share.Wait(context.Background(), workCopies*len(c.params["arguments"]))
	return share.Release
}

// room is the memory of one answer, which cannot be refused, since its call has run.
// Its size is not known in advance, and answers that each waited for more would
// block each other. So one at a time may go on beyond the budget.
type room struct {
	share    *request.Share
	overflow chan struct{}
	beyond   bool
}

func (g *gateway) newRoom() *room { return &room{share: g.answers.Share(), overflow: g.overflow} }

func (r *room) take(ctx context.Context, n int) error {
	if r.beyond || r.share.Take(answerCopies*n) {
		return nil
	}
	select {
	case r.overflow <- struct{}{}:
		r.beyond = true
		r.share.Release()
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// release leaves the room empty, to be used again.
func (r *room) release() {
	r.share.Release()
	if r.beyond {
		r.beyond = false
		<-r.overflow
	}
}

// metered takes room for what is read through it.
type metered struct {
	ctx  context.Context
	from io.Reader
	room *room
}

func (m metered) Read(b []byte) (int, error) {
	n, err := m.from.Read(b)
	if full := m.room.take(m.ctx, n); full != nil {
		return 0, full
	}
	return n, err
}
