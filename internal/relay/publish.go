package relay

import (
	"context"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/telemetry"
)

// publish sends the first unsent message of every chain, and waits for the answers
// before it sends the next ones.
func (r *Relay) publish(ctx context.Context, b *batch) {
	r.holdUnheard(ctx, b)
	for round := 0; ; round++ {
		var plain []*outgoing
		fenced := map[string][]*outgoing{}
		for _, c := range b.chains {
			switch m := c.firstUnsent(); {
			case m == nil || m.problem != nil:
			case m.to.fenced():
				fenced[m.to.Stream] = append(fenced[m.to.Stream], m)
			default:
				plain = append(plain, m)
			}
		}
		if len(plain)+len(fenced) == 0 {
			return
		}
		if round > 0 {
			r.renewIfDue(ctx, b)
		}
		r.publishPlain(ctx, b.js, plain)
		for _, messages := range fenced {
			for part := range slices.Chunk(messages, fencedBatchSize) {
				r.publishFenced(ctx, b.js, part)
			}
		}
	}
}

// sending is a publish that waits for its answer.
type sending struct {
	*outgoing
	span trace.Span
	ack  jetstream.PubAckFuture
}

// answer waits for the proof that the message is stored.
func (s sending) answer() (jetstream.PubAck, error) {
	select { // The client fails the future after the connection's ackWait.
	case ack := <-s.ack.Ok():
		if !provesStored(*ack) {
			return *ack, errOnlyIDKnown
		}
		return *ack, nil
	case err := <-s.ack.Err():
		return jetstream.PubAck{}, err
	}
}

// provesStored is false for an ack with no sequence. A cluster of NATS 2.10 notes a
// message's id before it replicates the message, and calls a later try a duplicate
// even if the first was refused or lost.
func provesStored(ack jetstream.PubAck) bool { return ack.Sequence > 0 }

// publishPlain pipelines messages. When it returns, this process holds no bytes of
// them that could still be sent.
func (r *Relay) publishPlain(ctx context.Context, js jetstream.JetStream, messages []*outgoing) {
	inFlight := make([]sending, 0, len(messages))
	for _, m := range messages {
		m.reach(ctx, probe.BeforePublish)
		if m.lapsed() {
			m.problem = lapsed
			continue
		}
		ack, err := js.PublishMsgAsync(m.message(), jetstream.WithRetryAttempts(0))
		if err != nil {
			r.failed(js, m, err)
			continue
		}
		inFlight = append(inFlight, sending{m, r.Telemetry.StartSend(ctx, m.row.Consumer, m.row.ID, &m.row.Message), ack})
	}
	for _, s := range inFlight {
		ack, err := s.answer()
		if err != nil {
			telemetry.End(s.span, "unsent", err)
			r.failed(js, s.outgoing, err)
			continue
		}
		telemetry.End(s.span, "sent", nil)
		r.acked(ctx, s.outgoing, ack)
	}
	if slices.ContainsFunc(messages, func(m *outgoing) bool { return m.unanswered }) {
		r.conn.flushOrReset(js)
	}
}

func (r *Relay) acked(ctx context.Context, m *outgoing, ack jetstream.PubAck) {
	own := !ack.Duplicate
	m.overtaken = own && m.lapsed()
	// A search proves nothing about another stream, or about a copy that has yet to arrive.
	searchedElsewhere := m.inDoubt && ack.Stream != m.row.SearchFrom.Stream
	mayBeTwice := m.unproven || m.row.Unanswered || searchedElsewhere
	m.sent = &Sent{Row: m.row, Stream: ack.Stream, Sequence: ack.Sequence, Own: own, Unverified: own && mayBeTwice}
	if ack.Stream != m.to.Stream {
		r.streams.route(m.subject(), ack.Stream)
	}
	m.reach(ctx, probe.AfterPublish)
}
