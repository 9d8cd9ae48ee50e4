package broker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema"
)

const (
	// pullWait is how long a pull stays open. It is short because a pull that a
	// server took with it is noticed only when it should have expired.
	pullWait = 2 * time.Second
	// BriefPull is how long it stays open for a [Demand] that is brief.
	BriefPull = 100 * time.Millisecond
	// PastOpenPull is a delay after which a message cannot come back by the pull that is open.
	PastOpenPull = 2 * pullWait
	// recheckEvery is how often the durable's settings are checked again.
	recheckEvery = 30 * time.Second
)

// FeedConfig says what a [Feed] pulls.
type FeedConfig struct {
	JetStream       jetstream.JetStream
	Stream, Durable string
	// Owner is the consumer's name, which marks a durable that the feed creates.
	// FormerOwner is its earlier name, whose durable the feed may take over.
	Owner, FormerOwner string
	// Subjects is the filter of such a durable. The default is Handled.
	Subjects []string
	// Handled lists the subjects that have handlers, which any durable must cover.
	Handled func() []string
	// Lease is the ack wait of the feed's own durable.
	Lease time.Duration
	// KeepLease restores it if another copy has set a longer one.
	KeepLease bool
	// MaxBytes bounds one pull.
	MaxBytes func() int
	Logger   *slog.Logger
}

// Receiver takes what a [Feed] pulls.
type Receiver interface {
	// AwaitDemand waits a short while for room. It returns no demand if there is none by then.
	AwaitDemand(ctx context.Context) Demand
	// Receive takes a message, for which it owes the feed an Ack or a GiveBack of msg.
	// It must not wait. If it returns false, the feed gives the message back.
	Receive(msg *nats.Msg, stored schema.Message, deliveries int) bool
}

// Demand is how many tasks are worth a pull.
type Demand struct {
	Tasks int
	// Brief is set if the number rests on what has just happened. Such a pull must
	// not stay open, or it would take as many of whatever comes next.
	Brief bool
}

// Feed pulls messages, one request at a time and never more than its receiver can
// use.
//
// It makes the requests itself. The client's own iterators take an empty message
// with a header named Status for a word from the server, so such a message would
// never be parked, and could stop them for good.
type Feed struct {
	cfg      FeedConfig
	receiver Receiver
	held     held
	earlier  earlier
	// link fails while the durable cannot be reached. pulls and acks fail while it
	// can, but NATS does not answer them.
	link, pulls, acks pace.Health

	// bound is the durable as it was last checked.
	bound   *jetstream.ConsumerInfo
	boundAt time.Time
	// streamSeen tells a stream that was made anew from the one before.
	streamSeen time.Time
	// start is the first sequence of a durable that is created before the first pull, or 0.
	start uint64

	mu      sync.Mutex
	replyTo string // of the pull that is open
	left    int
	// leftBefore is what left was when progressed last looked.
	leftBefore int
	ended      chan error
}

// NewFeed checks the names. It does not connect.
func NewFeed(cfg FeedConfig) (*Feed, error) {
	if err := errors.Join(checkName("Stream", cfg.Stream), checkName("Durable", cfg.Durable)); err != nil {
		return nil, err
	}
	f := &Feed{cfg: cfg}
	f.link.Name, f.link.Logger = "the feed from NATS", cfg.Logger
	f.pulls.Name, f.pulls.Logger = "pulling from NATS", cfg.Logger
	f.acks.Name, f.acks.Logger = "acking to NATS", cfg.Logger
	f.earlier.health.Name, f.earlier.health.Logger = "going back for the earlier tasks of a new handler", cfg.Logger
	f.earlier.owed = map[*nats.Msg]*owedMessage{}
	return f, nil
}

// Unreachable says why the durable cannot be reached, or is nil.
func (f *Feed) Unreachable() error { return f.link.Err() }

// Unanswered says why NATS does not answer pulls or acks, or is nil.
func (f *Feed) Unanswered() error {
	return errors.Join(f.pulls.Err(), f.acks.Err(), f.earlier.health.Err())
}

// Run pulls for the receiver, once Bind has succeeded. It returns nil when ctx ends,
// and an error if the connection has closed.
func (f *Feed) Run(ctx context.Context, receiver Receiver) error {
	f.receiver = receiver
	conn := f.cfg.JetStream.Conn()
	inbox := conn.NewInbox() + "."
	sub, err := conn.Subscribe(inbox+"*", f.receive)
	if err == nil {
		err = sub.SetPendingLimits(-1, -1) // The pulls are the limit.
	}
	if err != nil {
		return fmt.Errorf("semel: subscribe to NATS: %w", err)
	}
	defer drain(conn, sub)

	watcher := pace.NewGroup(ctx)
	defer watcher.Stop()
	watcher.Go(f.watchAcks)

	pause := pace.NewBackoff(50*time.Millisecond, min(3*time.Second, f.cfg.Lease/2))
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

// step makes one pull, if the receiver wants any tasks, and notes what fails.
func (f *Feed) step(ctx context.Context, conn *nats.Conn, replyTo string) error {
	if time.Since(f.boundAt) > recheckEvery || !conn.IsConnected() {
		err := f.bind(ctx)
		if ctx.Err() != nil || f.link.Set(err) != nil {
			return err
		}
	}
	want := f.receiver.AwaitDemand(ctx)
	if want.Tasks == 0 || f.deliverEarlier(ctx, want.Tasks) {
		return nil
	}
	// Health recovers, and the earlier messages go on, when a pull ends.
	want.Brief = want.Brief || f.pulls.Err() != nil || f.earlier.goal != nil
	err := f.pull(ctx, conn, replyTo, want)
	switch {
	case ctx.Err() != nil:
		return nil
	case errors.Is(err, errDisconnected):
		return f.link.Set(err)
	}
	return f.pulls.Set(err)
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
func (f *Feed) pull(ctx context.Context, conn *nats.Conn, replyTo string, want Demand) error {
	open := pullWait
	if want.Brief {
		open = BriefPull
	}
	request := struct {
		Batch    int           `json:"batch"`
		MaxBytes int           `json:"max_bytes"`
		Expires  time.Duration `json:"expires"`
	}{
		within(want.Tasks, f.bound.Config.MaxRequestBatch),
		within(f.cfg.MaxBytes(), f.bound.Config.MaxRequestMaxBytes),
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
	next := APIPrefix(f.cfg.JetStream) + "CONSUMER.MSG.NEXT." + f.bound.Stream + "." + f.bound.Name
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
func (f *Feed) progressed() bool {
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

func (f *Feed) receive(msg *nats.Msg) {
	meta, err := msg.Metadata()
	if err != nil { // Only a task has a subject to ack on.
		f.status(msg)
		return
	}
	f.held.add(msg)
	stored := schema.Message{
		Subject: msg.Subject, Header: msg.Header, Payload: msg.Data,
		Stream: meta.Stream, Sequence: meta.Sequence.Stream, StoredAt: meta.Timestamp.Truncate(time.Microsecond),
	}
	if !f.receiver.Receive(msg, stored, int(meta.NumDelivered)) {
		f.GiveBack(msg, 0)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.left--
	if f.left == 0 {
		f.end(nil)
	}
}

func (f *Feed) status(msg *nats.Msg) {
	f.mu.Lock()
	defer f.mu.Unlock()
	code, description := msg.Header.Get("Status"), msg.Header.Get("Description")
	switch {
	case msg.Subject != f.replyTo, code == "100":
	case code == "404", code == "408", description == "Batch Completed", description == "Message Size Exceeds MaxBytes":
		f.end(nil)
	case code == "503":
		f.end(fmt.Errorf("durable %s does not answer", f.cfg.Durable))
	default:
		f.end(fmt.Errorf("the server ended a pull: %s %s", code, description))
	}
}

func (f *Feed) end(err error) {
	select {
	case f.ended <- err:
	default:
	}
}
