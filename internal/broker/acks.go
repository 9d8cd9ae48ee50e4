package broker

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/kit/pace"
)

// held keeps the broker from redelivering the messages that this worker has,
// from the moment they arrive.
//
// Acks and naks are plain publishes whose errors are dropped: one that is lost
// only brings the message again, to an inbox that knows it.
type held struct {
	// ackWait is the durable's, as the server reports it.
	ackWait atomic.Int64

	mu       sync.Mutex
	messages map[*nats.Msg]time.Time
	acks     []*nats.Msg
	// ackSubject is that of the latest ack.
	ackSubject string
}

// A busy worker sends its acks together, which spares it and the server a system
// call for each. One that holds few messages may be waiting for those acks to
// get more, and sends each at once.
const (
	busyFrom = 16
	ackDelay = 25 * time.Millisecond
)

func (h *held) add(msg *nats.Msg) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.messages == nil {
		h.messages = map[*nats.Msg]time.Time{}
	}
	h.messages[msg] = time.Now()
}

// drop comes before a nak, whose delay a late heartbeat would cancel.
func (h *held) drop(msg *nats.Msg) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.messages, msg)
}

// Ack tells the broker that a message is done with.
func (f *Feed) Ack(msg *nats.Msg) {
	if isEarlier(msg) {
		f.earlier.ack(msg)
		return
	}
	h := &f.held
	h.mu.Lock()
	delete(h.messages, msg)
	h.acks, h.ackSubject = append(h.acks, msg), msg.Reply
	busy, first := len(h.messages) >= busyFrom, len(h.acks) == 1
	h.mu.Unlock()
	if !busy {
		h.flush()
	} else if first {
		time.AfterFunc(ackDelay, h.flush)
	}
}

func (h *held) lastAcked() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ackSubject
}

func (h *held) flush() {
	h.mu.Lock()
	acks := h.acks
	h.acks = nil
	h.mu.Unlock()
	for _, msg := range acks {
		_ = msg.Respond(nil) // An empty answer is an ack.
	}
}

// FlushAcks sends the acks that wait for others.
func (f *Feed) FlushAcks() { f.held.flush() }

// GiveBack has a message sent again, to any copy, after a delay. msg may be nil.
func (f *Feed) GiveBack(msg *nats.Msg, delay time.Duration) {
	switch {
	case msg == nil:
	case isEarlier(msg):
		f.earlier.putOff(msg, time.Now().Add(delay))
	default:
		f.held.drop(msg)
		_ = msg.NakWithDelay(delay)
	}
}

// AckWait is how long the durable waits for a silent copy before it sends a message again.
func (f *Feed) AckWait() time.Duration { return time.Duration(f.held.ackWait.Load()) }

// Heartbeat keeps the messages that have not been answered, until ctx ends.
func (f *Feed) Heartbeat(ctx context.Context) {
	h := &f.held
	defer h.flush()
	pace.Repeat(ctx, 0, func() time.Duration {
		every := max(f.AckWait()/5, 5*time.Millisecond)
		h.mu.Lock()
		defer h.mu.Unlock()
		for msg, since := range h.messages {
			if time.Since(since) >= every {
				_ = msg.InProgress()
			}
		}
		return every
	})
}
