package recovery

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
)

// Plan is how far a durable goes back.
type Plan struct {
	// From is the first sequence to deliver again, or 0 if the durable stays as it is.
	From uint64
	// Shortfall says what the stream cannot bring back, if anything.
	Shortfall string

	durable *jetstream.ConsumerInfo
}

// Record makes sure that a loss which Compare has seen is in Postgres.
func (s Site) Record(ctx context.Context) (Timeline, error) {
	timeline, err := s.Beat(ctx)
	if timeline.Beat > 0 { // Workers will write the mirror, if this account may not.
		return timeline, nil
	}
	return timeline, err
}

// Plan works out the rewind for a loss.
func (s Site) Plan(ctx context.Context, loss Loss) (Plan, error) {
	stream, durable, err := s.tasks(ctx)
	if err != nil {
		return Plan{}, err
	}
	plan := Plan{From: max(loss.AckedThrough+1, ownersStart(&durable.Config)), durable: durable}
	madeBySemel := durable.Config.Metadata[broker.OwnerKey] != ""
	switch {
	case stream.Config.Retention == jetstream.WorkQueuePolicy, stream.Config.Retention == jetstream.InterestPolicy:
		return Plan{Shortfall: "its stream deletes what is acked, so the lost tasks must be sent again"}, nil
	case loss.Seq != 0 && broker.Began(stream).After(loss.BrokerTime): // Its sequences now belong to other messages.
		return Plan{Shortfall: "its stream has been made anew since, so the lost tasks must be sent again"}, nil
	case loss.SurvivedAt.IsZero() && !madeBySemel:
		return Plan{Shortfall: "no beat survived, and its durable may have run tasks before Semel kept their keys, so rewind it yourself"}, nil
	case stream.State.FirstSeq > plan.From:
		plan.Shortfall = fmt.Sprintf("its stream no longer has messages %d to %d", plan.From, stream.State.FirstSeq-1)
	}
	return plan, nil
}

// startMark is the metadata that keeps a durable's own start sequence, once Rewind
// has made it again with another.
const startMark = "semel.start_sequence"

// ownersStart is the start sequence that the durable's creator gave it, or 0. The
// start that an earlier rewind gave it is no limit to a later one.
func ownersStart(config *jetstream.ConsumerConfig) uint64 {
	if start, err := strconv.ParseUint(config.Metadata[startMark], 10, 64); err == nil {
		return start
	}
	return config.OptStartSeq
}

// Rewind carries out a plan. It may be repeated, and workers may be running.
func (s Site) Rewind(ctx context.Context, plan Plan) error {
	if plan.From == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second) // Stopping halfway would leave no durable.
	defer cancel()
	config := plan.durable.Config
	if canReset(&config) && plan.From >= config.OptStartSeq {
		_, err := s.JetStream.ResetConsumerToSequence(ctx, s.Stream, s.Durable, plan.From)
		return err
	}
	if err := s.JetStream.DeleteConsumer(ctx, s.Stream, s.Durable); err != nil {
		return err
	}
	metadata := map[string]string{startMark: strconv.FormatUint(ownersStart(&config), 10)}
	maps.Copy(metadata, config.Metadata)
	config.Metadata = metadata
	config.DeliverPolicy, config.OptStartSeq, config.OptStartTime = jetstream.DeliverByStartSequencePolicy, plan.From, nil
	_, err := s.JetStream.CreateConsumer(ctx, s.Stream, config)
	if err != nil && !errors.Is(err, jetstream.ErrConsumerExists) { // A worker has made it again, from the start.
		return fmt.Errorf("the durable was deleted, and must be created again from sequence %d: %w", plan.From, err)
	}
	return nil
}

// canReset reports whether the server can move a durable without deleting it.
func canReset(config *jetstream.ConsumerConfig) bool {
	fixedStart := config.DeliverPolicy == jetstream.DeliverAllPolicy || config.DeliverPolicy == jetstream.DeliverByStartSequencePolicy
	return broker.Since214(config.Metadata) && fixedStart
}
