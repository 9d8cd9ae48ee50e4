package consumer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

const (
	// pullWait is how long a pull stays open. It is short because a pull that a
	// server took with it is noticed only when it should have expired.
	pullWait = 2 * time.Second
	// recheckEvery is how often the durable's settings are checked again.
	recheckEvery = 30 * time.Second
)

// feed pulls messages, one request at a time and never more than the lanes can
// use.
//
// It makes the requests itself. The client's own iterators take an empty message
// with a header named Status for a word from the server, so such a message would
// never be parked, and could stop them for good.
type feed struct {
	w *Worker
	// bound is the durable as it was last checked.
	bound   *jetstream.ConsumerInfo
	boundAt time.Time
	// streamCreated tells a stream that was made anew from the one before.
	streamCreated time.Time

	mu      sync.Mutex
	replyTo string // of the pull that is open
	left    int
	// leftBefore is what left was when progressed last looked.
	leftBefore int
	ended      chan error
}

// run returns nil when ctx ends, and an error if the connection has closed.
func (f *feed) run(ctx context.Context) error {
	conn := f.w.cfg.JetStream.Conn()
	inbox := conn.NewInbox() + "."
	sub, err := conn.Subscribe(inbox+"*", f.receive)
	if err == nil {
		err = sub.SetPendingLimits(-1, -1) // The pulls are the limit.
	}
	if err != nil {
		return fmt.Errorf("semel: subscribe to NATS: %w", err)
	}
	defer drain(conn, sub)

	var watcher sync.WaitGroup
	defer watcher.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	watcher.Go(func() { f.watchAcks(ctx) })

	pause := pace.NewBackoff(50*time.Millisecond, min(3*time.Second, f.w.engine.Lease/2))
	for n := 0; ctx.Err() == nil; n++ {
		if conn.IsClosed() {
			return fmt.Errorf("semel: %w", errClosed)
		}
		if err := f.step(ctx, conn, inbox+strconv.Itoa(n)); err != nil {
			f.boundAt = time.Time{} // The durable may have gone.
			pause.Wait(ctx)
		} else {
			pause.Reset()
		}
	}
	return nil
}

// step makes one pull, if the lanes want any tasks, and notes in Health what fails.
func (f *feed) step(ctx context.Context, conn *nats.Conn, replyTo string) error {
	w := f.w
	if time.Since(f.boundAt) > recheckEvery || !conn.IsConnected() {
		err := f.bind(ctx)
		if ctx.Err() != nil || w.nats.Set(err) != nil {
			return err
		}
	}
	for _, d := range w.lanes.surplus(time.Now()) {
		w.giveBack(d)
	}
	want := w.awaitDemand(ctx, surplusAfter/2)
	if want.tasks == 0 {
		return nil
	}
	want.brief = want.brief || w.pulls.Err() != nil // Health recovers when a pull ends.
	err := f.pull(ctx, conn, replyTo, want)
	switch {
	case ctx.Err() != nil:
		return nil
	case errors.Is(err, errDisconnected):
		return w.nats.Set(err)
	}
	return w.pulls.Set(err)
}

var errDisconnected = errors.New("not connected to NATS")

// drain lets the messages that are on their way arrive, so that they can be
// given back at once and need not wait out the ack timer.
func drain(conn *nats.Conn, sub *nats.Subscription) {
	closed := sub.StatusChanged(nats.SubscriptionClosed)
	if conn.IsConnected() && sub.Drain() == nil {
		select {
		case <-closed:
			return
		case <-time.After(time.Second):
		}
	}
	_ = sub.Unsubscribe() // It fails only if it is gone already.
}

// pull asks for messages, and returns when the server has no more to say.
func (f *feed) pull(ctx context.Context, conn *nats.Conn, replyTo string, want demand) error {
	open := pullWait
	if want.brief {
		open = window
	}
	request := struct {
		Batch    int           `json:"batch"`
		MaxBytes int           `json:"max_bytes"`
		Expires  time.Duration `json:"expires"`
	}{
		within(want.tasks, f.bound.Config.MaxRequestBatch),
		within(maxBytes+f.w.relay.MaxPayload(), f.bound.Config.MaxRequestMaxBytes),
		within(open, f.bound.Config.MaxRequestExpires),
	}
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	ended := make(chan error, 1)
	f.mu.Lock()
	f.replyTo, f.left, f.leftBefore, f.ended = replyTo, request.Batch, request.Batch, ended
	f.mu.Unlock()

	reconnects, start := conn.Stats().Reconnects, time.Now()
	next := broker.APIPrefix(f.w.cfg.JetStream) + "CONSUMER.MSG.NEXT." + f.bound.Stream + "." + f.bound.Name
	if err := conn.PublishRequest(next, replyTo, body); err != nil {
		return err
	}
	for {
		select {
		case err := <-ended:
			return err
		case <-ctx.Done():
			return nil
		case <-time.After(200 * time.Millisecond):
			if !conn.IsConnected() || conn.Stats().Reconnects != reconnects {
				return errDisconnected
			}
			if time.Since(start) < request.Expires+pullWait {
				continue
			}
			if denial := denied(conn, next); denial != nil {
				return fmt.Errorf("this user may not pull; allow it %s: %w", next, denial)
			}
			if f.progressed() {
				start = time.Now()
				continue
			}
			return errors.New("the server did not answer a pull")
		}
	}
}

// progressed reports whether messages are still arriving, as a large pull's do over a slow link.
func (f *feed) progressed() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	before := f.leftBefore
	f.leftBefore = f.left
	return f.left < before
}

// within caps a value at a durable's limit, where 0 is none.
func within[T int | time.Duration](value, limit T) T {
	if limit > 0 {
		return min(value, limit)
	}
	return value
}

func (f *feed) receive(msg *nats.Msg) {
	meta, err := msg.Metadata()
	if err != nil { // Only a task has a subject to ack on.
		f.status(msg)
		return
	}
	w := f.w
	w.held.add(msg)
	d := &delivery{msg: msg, Arrival: task.Arrival{Deliveries: int(meta.NumDelivered), Message: schema.Message{
		Subject: msg.Subject, Header: msg.Header, Payload: msg.Data,
		Stream: meta.Stream, Sequence: meta.Sequence.Stream, StoredAt: meta.Timestamp.Truncate(time.Microsecond),
	}}}
	if !w.admit(d) {
		w.held.giveBack(msg, 0)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.left--
	if f.left == 0 {
		f.end(nil)
	}
}

func (f *feed) status(msg *nats.Msg) {
	f.mu.Lock()
	defer f.mu.Unlock()
	code, description := msg.Header.Get("Status"), msg.Header.Get("Description")
	switch {
	case msg.Subject != f.replyTo, code == "100":
	case code == "404", code == "408", description == "Batch Completed", description == "Message Size Exceeds MaxBytes":
		f.end(nil)
	case code == "503":
		f.end(fmt.Errorf("durable %s does not answer", f.w.cfg.Durable))
	default:
		f.end(fmt.Errorf("the server ended a pull: %s %s", code, description))
	}
}

func (f *feed) end(err error) {
	select {
	case f.ended <- err:
	default:
	}
}
