// Package relay moves committed messages from the outbox into their streams,
// each once.
//
// A message is claimed, with its stream's floor, before it is published, and
// marked sent after. One that is claimed again is in doubt, and is looked for
// above its floor before it is published.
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

	"github.com/semel/semel/internal/engine"
	"github.com/semel/semel/internal/health"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/retention"
	"github.com/semel/semel/internal/store"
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
	Store                 *store.Store
	JetStream             jetstream.JetStream
	Lease, Poll, KeepSent time.Duration
	Logger                *slog.Logger
	Telemetry             *telemetry.Telemetry
}

// Relay is one of any number of relays on an outbox.
type Relay struct {
	Config
	conn    *connection
	streams streams
	express express

	alarm    pace.Alarm
	health   health.Part
	running  atomic.Bool
	slots    chan struct{}
	inFlight sync.WaitGroup
}

// New fills in the defaults and checks the settings.
func New(cfg Config) (*Relay, error) {
	cfg.Lease = cmp.Or(cfg.Lease, engine.DefaultLease)
	cfg.Poll = cmp.Or(cfg.Poll, min(time.Second, cfg.Lease/2))
	cfg.KeepSent = cmp.Or(cfg.KeepSent, 24*time.Hour)
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	switch {
	case cfg.JetStream == nil:
		return nil, errors.New("semel: Config.JetStream is required")
	case cfg.Lease < engine.MinLease:
		return nil, fmt.Errorf("semel: Config.Lease is %s, and the least is %s", cfg.Lease, engine.MinLease)
	case cfg.Poll < 0 || cfg.KeepSent < 0:
		return nil, errors.New("semel: Config.Poll or Config.KeepSent is negative")
	}
	r := &Relay{Config: cfg, slots: make(chan struct{}, maxBatches)}
	r.health.Name, r.health.Logger = "the relay", cfg.Logger
	// A publish must time out while its claim holds, or the failure is never recorded.
	ackWait := min(cfg.Lease/2, 5*time.Second)
	r.conn = &connection{template: cfg.JetStream, logger: cfg.Logger, ackWait: ackWait, reconnected: r.Wake}
	r.streams.silent = map[string]time.Time{}
	return r, nil
}

// Wake makes the relay look at the outbox now.
func (r *Relay) Wake() { r.alarm.Ring(0) }

// Health is nil while the relay runs and reaches both servers.
func (r *Relay) Health() error {
	if !r.running.Load() {
		return errors.New("semel: the relay is not running")
	}
	return r.health.Err()
}

// Run relays until ctx ends, and then finishes the messages that it has claimed.
func (r *Relay) Run(ctx context.Context) error {
	if !r.running.CompareAndSwap(false, true) {
		return errors.New("semel: the relay is already running")
	}
	defer r.running.Store(false)
	defer r.conn.close()
	var loops sync.WaitGroup
	loops.Go(func() { r.runExpress(ctx) })
	purger := retention.Purger{Store: r.Store, Logger: r.Logger, Telemetry: r.Telemetry}
	loops.Go(func() { purger.Run(ctx, retention.Sent(r.Store, r.KeepSent)) })

	pause := pace.NewBackoff(100*time.Millisecond, 5*time.Second)
	for live := true; live; {
		wait, err := r.step(ctx)
		if r.health.Set(err) != nil {
			live = pause.Wait(ctx)
			continue
		}
		pause.Reset()
		live = r.alarm.Wait(ctx, wait)
	}
	if r.health.Err() == nil {
		_, _ = r.step(ctx) // For what was committed last. Another relay will do it otherwise.
	}
	loops.Wait()
	r.inFlight.Wait()
	return nil
}

// step claims one batch and starts it. It returns how long to wait for more.
func (r *Relay) step(ctx context.Context) (wait time.Duration, err error) {
	ctx = context.WithoutCancel(ctx)
	js, err := r.conn.connected()
	if err != nil {
		return 0, err
	}
	r.slots <- struct{}{}
	b, offer, err := r.claim(ctx, js)
	if err != nil || len(b.chains) == 0 {
		<-r.slots
	} else {
		r.start(func() { r.deliver(ctx, b) })
	}
	switch {
	case err != nil:
		return 0, err
	case offer.More:
		return 0, nil
	case offer.Next > 0:
		return min(offer.Next, r.Poll), nil
	}
	return r.Poll, nil
}

// deliver takes a claimed batch to its end. A search can be long, so chains
// that need none do not wait for it.
func (r *Relay) deliver(ctx context.Context, b *batch) {
	var parts sync.WaitGroup
	for _, part := range b.splitByDoubt() {
		parts.Go(func() {
			r.resolveDoubts(ctx, part)
			r.publish(ctx, part)
			r.settle(ctx, part.chains)
		})
	}
	parts.Wait()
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

// claim commits "sending" for the messages that are due.
func (r *Relay) claim(ctx context.Context, js jetstream.JetStream) (*batch, *store.Offer, error) {
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	offer, err := r.Store.OfferOutgoing(ctx, batchSize, r.Lease)
	if err != nil {
		return nil, nil, fmt.Errorf("read the outbox: %w", err)
	}
	b := &batch{js: js}
	// The rows are locked meanwhile, and Postgres allows a lease of silence.
	lookups, stop := context.WithTimeout(ctx, min(r.Lease/2, 2*time.Second))
	defer stop()
	missing := map[string]*problem{}
	for _, rows := range offer.Chains {
		var chain []*outgoing
		for _, row := range rows {
			m := &outgoing{row: row, inDoubt: row.Floor.Stream != ""}
			var floor store.Floor
			if err := offer.Unreadable[row.ID]; err != nil {
				m.problem = &problem{store.ReasonRefused, err}
			} else if m.problem = missing[row.Message.Subject]; m.problem == nil {
				floor, m.problem = r.streams.findOrShun(lookups, js, row.Message.Subject)
				missing[row.Message.Subject] = m.problem
			}
			if m.stream = floor.Stream; !m.inDoubt {
				row.Floor = floor // A floor that is there stays: an earlier copy would lie above it.
			}
			chain = append(chain, m)
		}
		b.chains = append(b.chains, chain)
	}
	until := r.usableUntil()
	if err := offer.Claim(ctx, r.Lease); err != nil {
		return nil, nil, fmt.Errorf("claim messages: %w", err)
	}
	b.extend(until)
	return b, offer, nil
}

// usableUntil is how long a claim that is about to be written may be acted on.
// The margin is for a publish that is on its way when another relay takes over.
func (r *Relay) usableUntil() time.Time { return time.Now().Add(r.Lease * 3 / 4) }

func (r *Relay) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, max(r.Lease, 10*time.Second))
}

// settle commits "sent", and gives back the rest. If it cannot, the claims lapse
// and the messages are in doubt.
func (r *Relay) settle(ctx context.Context, chains [][]*outgoing) {
	var sent []store.Sent
	var unsent []store.Unsent
	unverified := 0
	for _, chain := range chains {
		// Only the first to fail is stuck. The rest wait for it, and follow at once.
		stuck := firstUnsent(chain)
		for _, m := range chain {
			if m.sent != nil {
				if sent = append(sent, *m.sent); m.sent.Unverified {
					unverified++
					r.Logger.Warn("semel: published with no proof that an earlier copy was not stored", "key", m.row.Identity.Key, "stream", m.stream)
				}
				continue
			}
			u := store.Unsent{Row: m.row, Untouched: !m.inDoubt}
			if p := m.problem; m == stuck && p != nil && p.reason != "" {
				u.Reason, u.Error = p.reason, p.err.Error()
				r.Telemetry.CountStuck(ctx, u.Reason)
				u.RetryIn = pace.Nth(250*time.Millisecond, 30*time.Second, m.row.Failures+1)
				if n := m.row.Failures; n&(n-1) == 0 && len(unsent) < 10 {
					r.Logger.Warn("semel: an outgoing message is stuck", "key", m.row.Identity.Key, "subject", m.row.Message.Subject,
						"reason", u.Reason, "error", u.Error)
				}
			}
			unsent = append(unsent, u)
		}
	}
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	r.Telemetry.CountSent(ctx, len(sent), unverified)
	err := r.Store.SettleOutgoing(ctx, sent, unsent)
	if err != nil {
		err = r.Store.SettleOutgoing(ctx, sent, unsent) // The connection may only have been stale.
	}
	if err != nil {
		_ = r.health.Set(fmt.Errorf("mark messages sent: %w", err))
	}
	if len(unsent) > 0 || len(sent) > 0 && hasOrder(chains) {
		r.Wake()
	}
}
