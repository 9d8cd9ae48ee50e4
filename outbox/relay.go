package outbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/internal/upkeep"
)

// RelayConfig configures a [Relay].
type RelayConfig struct {
	// Pool is required.
	Pool *pgxpool.Pool
	// JetStream is required. The relay opens a connection of its own with the
	// same options, but with no reconnect buffer. On a server older than 2.10 it
	// publishes nothing, and [Relay.Health] says why.
	JetStream jetstream.JetStream
	// Schema holds Semel's tables. The default is "semel".
	Schema string
	// Lease is how soon the messages of a relay that died are taken over. The
	// default is 30 seconds.
	Lease time.Duration
	// Poll is the longest that a message waits for an idle relay, if its transaction went
	// on for over two seconds after writing it. Others are found within 125 ms. The default
	// is one second, or half the lease if that is less. See also [Relay.Wake].
	Poll time.Duration
	// KeepSent is how long sent messages are kept, to be published again if the
	// broker loses them. The default is 24 hours. It is for every sender on the schema
	// but a worker that sets its own. Of several Relays, the last to start decides.
	KeepSent time.Duration
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// Relay publishes the outbox's messages. Any number may run on one schema.
type Relay struct{ relay *relay.Relay }

// NewRelay returns a Relay that is not yet running.
func NewRelay(cfg RelayConfig) (*Relay, error) {
	if cfg.Pool == nil {
		return nil, errors.New("semel: Config.Pool is required")
	}
	db, err := pg.New(cfg.Pool, cfg.Schema)
	if err != nil {
		return nil, err
	}
	tel, err := telemetry.New("", cfg.TracerProvider, cfg.MeterProvider)
	if err != nil {
		return nil, fmt.Errorf("semel: set up metrics: %w", err)
	}
	r, err := relay.New(relay.Config{
		DB: db, JetStream: cfg.JetStream, Lease: cfg.Lease, Poll: cfg.Poll, KeepSent: cfg.KeepSent, Logger: cfg.Logger, Telemetry: tel,
	})
	if err != nil {
		return nil, err
	}
	return &Relay{relay: r}, nil
}

// Run relays until ctx ends, finishes what it has claimed, and returns nil. It
// waits out outages of either server. It returns an error only at the start,
// for a schema that is not migrated or a login that is refused.
func (r *Relay) Run(ctx context.Context) error {
	checking, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := schema.Check(checking, r.relay.DB); pg.Misconfigured(err) {
		return fmt.Errorf("semel: start the relay: %w", err)
	}
	stop, err := upkeep.Observe(r.relay.DB, r.relay.Telemetry)
	if err != nil {
		return fmt.Errorf("semel: set up metrics: %w", err)
	}
	defer stop()
	listed, unlist := context.WithCancel(ctx)
	var listing sync.WaitGroup
	listing.Go(func() { upkeep.AnnounceRelay(listed, r.relay.DB, r.relay.Logger) })
	listing.Go(func() { upkeep.WatchStalled(listed, r.relay.DB, r.relay.Lease, r.relay.Logger) })
	defer listing.Wait()
	defer unlist()
	return r.relay.Run(ctx)
}

// Wake makes the relay look at the outbox now. Call it after a commit, to spare
// the messages the wait for its next look.
func (r *Relay) Wake() { r.relay.Wake() }

// Health returns nil while the relay runs and reaches both servers.
func (r *Relay) Health() error { return r.relay.Health() }
