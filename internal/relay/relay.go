// Package relay moves committed messages from the outbox into their streams,
// each once.
//
// A message is claimed before it is published, and marked sent after. The claim
// records the stream's position. A message that is claimed again is in doubt, and
// is looked for from that position on before it is published. Start reading at
// step and deliver. A worker's own messages take a shorter way, in fastpath.go and log.go.
package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

const (
	batchSize = 1000
	// A batch that takes longer than patience goes on in the background, so that
	// a stream which does not answer holds up no other.
	patience   = 250 * time.Millisecond
	maxBatches = 8
)

// Config is documented at outbox.RelayConfig.
type Config struct {
	DB                    *pg.DB
	JetStream             jetstream.JetStream
	Lease, Poll, KeepSent time.Duration
	// InWorker is set if a worker hands it messages. KeepSent is then only for that consumer, whose worker records it.
	InWorker bool
	// CheckForLoss, if set, returns once a loss of commits that can be noticed is on record.
	CheckForLoss func(context.Context)
	Logger       *slog.Logger
	Telemetry    *telemetry.Telemetry
}

// Relay is one of any number of relays on an outbox.
type Relay struct {
	Config
	conn      *connection
	streams   streams
	listeners listeners
	readings  readings
	fastPath  fastPath
	late      lateCopies
	lost      lostIndexes
	limit     batchLimit
	floors    LineFloors

	nextOffer OfferRequest // only for the goroutine of Run
	// clogged is set when most of a batch could not be sent.
	clogged atomic.Bool

	alarm     pace.Alarm
	health    pace.Health
	logHealth pace.Health
	running   atomic.Bool
	stopping  atomic.Bool
	slots     chan struct{} // one for each batch in flight
	inFlight  sync.WaitGroup
}

// New fills in the defaults and checks the settings.
func New(cfg Config) (*Relay, error) {
	cfg.Lease = min(cmp.Or(cfg.Lease, schema.DefaultLease), pace.Longest)
	cfg.Poll = cmp.Or(cfg.Poll, min(time.Second, cfg.Lease/2))
	cfg.Logger = redact.Logger(cfg.Logger)
	switch {
	case cfg.JetStream == nil:
		return nil, errors.New("semel: Config.JetStream is required")
	case cfg.Lease < schema.MinLease:
		return nil, fmt.Errorf("semel: Config.Lease is %s, and the least is %s", cfg.Lease, schema.MinLease)
	case cfg.Poll < 0 || cfg.KeepSent < 0:
		return nil, errors.New("semel: Config.Poll or Config.KeepSent is negative")
	}
	r := &Relay{Config: cfg, slots: make(chan struct{}, maxBatches)}
	r.health.Name, r.health.Logger = "the relay", cfg.Logger
	r.logHealth.Name, r.logHealth.Logger = "the relay's log", cfg.Logger
	// A publish must time out while its claim holds, or the failure is never recorded.
	ackWait := min(cfg.Lease/2, 5*time.Second)
	r.conn = &connection{template: cfg.JetStream, logger: cfg.Logger, ackWait: ackWait, changed: r.Wake}
	r.streams = streams{logger: cfg.Logger, routes: map[string]string{}, silent: map[string]time.Time{}, unfenced: map[string]bool{}}
	r.listeners.byStream, r.readings.byStream = map[string]filters{}, map[string]*reading{}
	r.nextOffer = OfferRequest{Lease: cfg.Lease, Cursor: new(pg.Cursor), Floors: &r.floors, Horizon: cfg.Poll}
	return r, nil
}

// Wake makes the relay look at the outbox now.
func (r *Relay) Wake() { r.alarm.Ring(0) }

// Health is nil while the relay runs and reaches both servers.
func (r *Relay) Health() error {
	if !r.running.Load() {
		return errors.New("semel: the relay is not running")
	}
	return cmp.Or(r.health.Err(), r.logHealth.Err())
}

// Run relays until ctx ends, and then finishes the messages that it has claimed.
func (r *Relay) Run(ctx context.Context) error {
	if !r.running.CompareAndSwap(false, true) {
		return errors.New("semel: the relay is already running")
	}
	defer r.running.Store(false)
	defer r.conn.close()
	// What is claimed when ctx ends gets a bounded time to finish.
	work, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	var loops sync.WaitGroup
	if r.InWorker {
		loops.Go(func() { r.runFastPath(ctx, work) })
	}
	loops.Go(func() { r.purge(ctx) })
	loops.Go(func() { r.watch(ctx) })

	pause := pace.NewBackoff(100*time.Millisecond, 5*time.Second)
	r.alarm.Repeat(ctx, 0, func() time.Duration {
		wait, err := r.step(work)
		if r.health.Set(err) != nil {
			pause.Wait(ctx) // No wake-up cuts this short.
			return 0
		}
		pause.Reset()
		return wait
	})
	r.stopping.Store(true)
	defer r.stopping.Store(false)
	defer time.AfterFunc(r.longestWait(), abandon).Stop()
	if r.health.Err() == nil {
		_, _ = r.step(work) // For what was committed last. Another relay will do it otherwise.
	}
	loops.Wait()
	r.inFlight.Wait()
	return nil
}

// step claims one batch and starts it. It returns how long to wait for more.
func (r *Relay) step(ctx context.Context) (wait time.Duration, err error) {
	r.countLateCopies(ctx)
	js, err := r.conn.connected()
	if err != nil {
		return 0, err
	}
	if !r.takeSlot() {
		return 0, fmt.Errorf("its %d batches have all been under way for %s", maxBatches, r.longestWait())
	}
	b, offer, err := r.claim(ctx, js)
	if err != nil || len(b.chains) == 0 {
		<-r.slots
	} else {
		r.start(func() { r.deliver(ctx, b) })
	}
	var swept bool
	if err == nil && offer.LogIsDue {
		swept, err = r.sweepLogs(ctx)
	}
	switch {
	case err != nil:
		return 0, err
	case offer.More || swept:
		return 0, nil
	case offer.Next > 0:
		return min(offer.Next, r.Poll), nil
	}
	return pg.IdleRest(r.Poll, r.Lease), nil
}

// deliver takes a claimed batch to its end.
func (r *Relay) deliver(ctx context.Context, b *batch) {
	var parts sync.WaitGroup
	for _, part := range b.split() {
		parts.Go(func() {
			r.routeUnlisted(ctx, part)
			r.findLostCopies(ctx, part)
			r.resolveDoubts(ctx, part)
			r.publish(ctx, part)
			r.checkLink(part)
			r.settle(ctx, part.chains)
		})
	}
	parts.Wait()
	r.limit.adjust(!b.ranOutOfTime())
}

// checkLink asks whether it was the relay's own connection that left questions
// unanswered. Such a relay would otherwise go on taking messages from those that
// can send them, and put them off for longer each time.
func (r *Relay) checkLink(b *batch) {
	var unanswered []*outgoing
	for m := range b.messages() {
		// A publish that went unanswered has had its check.
		if m.problem != nil && m.problem.reason == schema.ReasonNoAnswer && !m.unanswered {
			unanswered = append(unanswered, m)
		}
	}
	if len(unanswered) > 0 && r.conn.flushOrReset(b.js) {
		giveUp(unanswered, silentLink)
	}
}

// takeSlot waits for room for one more batch, and reports whether it came in time.
func (r *Relay) takeSlot() bool {
	select {
	case r.slots <- struct{}{}:
		return true
	case <-time.After(r.longestWait()):
		return false
	}
}

// start runs a batch, whose slot has been taken, and waits a little for it.
func (r *Relay) start(work func()) {
	done := make(chan struct{})
	r.inFlight.Go(func() {
		defer func() { <-r.slots; close(done) }()
		work()
	})
	select {
	case <-done:
	case <-time.After(patience):
	}
}

func (r *Relay) longestWait() time.Duration { return max(r.Lease, 10*time.Second) }

// bounded is for a round trip to Postgres. Cancelling one would destroy its
// connection and leave its outcome unknown, so only time ends it.
func (r *Relay) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), r.longestWait())
}
