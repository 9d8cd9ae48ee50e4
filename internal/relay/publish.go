package relay

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/telemetry"
)

// outgoing is a claimed row on its way.
type outgoing struct {
	row    *store.Outgoing
	stream string
	// until is when the claim may no longer be acted on.
	until time.Time
	// inDoubt is set if a copy may have left a relay and may be stored.
	inDoubt  bool
	unproven bool

	sent    *store.Sent
	problem *problem
}

// batch is chains of messages, each to be published in order.
type batch struct {
	js     jetstream.JetStream
	chains [][]*outgoing
}

func (b *batch) extend(until time.Time) {
	for _, chain := range b.chains {
		for _, m := range chain {
			m.until = until
		}
	}
}

// splitByDoubt parts the chains that hold a message in doubt from the others.
func (b *batch) splitByDoubt() map[bool]*batch {
	parts := map[bool]*batch{}
	for _, chain := range b.chains {
		doubt := slices.ContainsFunc(chain, func(m *outgoing) bool { return m.inDoubt })
		if parts[doubt] == nil {
			parts[doubt] = &batch{js: b.js}
		}
		parts[doubt].chains = append(parts[doubt].chains, chain)
	}
	return parts
}

func firstUnsent(chain []*outgoing) *outgoing {
	if i := slices.IndexFunc(chain, func(m *outgoing) bool { return m.sent == nil }); i >= 0 {
		return chain[i]
	}
	return nil
}

func hasOrder(chains [][]*outgoing) bool {
	return slices.ContainsFunc(chains, func(chain []*outgoing) bool { return chain[0].row.OrderingKey != "" })
}

type flight struct {
	*outgoing
	span trace.Span
	ack  jetstream.PubAckFuture
}

// publish sends the first unsent message of every chain, pipelined, and waits
// for the answers before it sends the next ones.
func (r *Relay) publish(ctx context.Context, b *batch) {
	for flights := make([]flight, 0, len(b.chains)); ; flights = flights[:0] {
		for _, chain := range b.chains {
			m := firstUnsent(chain)
			if m == nil || m.problem != nil {
				continue
			}
			if f, ok := r.send(ctx, b.js, m); ok {
				flights = append(flights, f)
			}
		}
		if len(flights) == 0 {
			return
		}
		for _, f := range flights {
			r.land(ctx, b.js, f)
		}
	}
}

var errLapsed = errors.New("the relay's claim ran out")

func (r *Relay) send(ctx context.Context, js jetstream.JetStream, m *outgoing) (flight, bool) {
	m.probe(ctx, probe.BeforePublish)
	msg := &nats.Msg{Subject: m.row.Message.Subject, Header: m.row.Message.Header, Data: m.row.Message.Payload}
	// No Nats-Expected-Stream: it is stored with the message, and a stream that
	// this one republishes into would refuse the copy without a word.
	msg.Header[jetstream.MsgIDHeader] = []string{m.row.ID.String()}
	if time.Now().After(m.until) {
		m.problem = &problem{err: errLapsed}
		return flight{}, false
	}
	ack, err := js.PublishMsgAsync(msg, jetstream.WithRetryAttempts(0))
	if err != nil {
		r.failed(js, m, err)
		return flight{}, false
	}
	return flight{m, r.Telemetry.StartSend(ctx, m.row), ack}, true
}

func (r *Relay) land(ctx context.Context, js jetstream.JetStream, f flight) {
	select {
	case ack := <-f.ack.Ok():
		f.sent = &store.Sent{Row: f.row, Stream: ack.Stream, Sequence: ack.Sequence, Unverified: f.unproven && !ack.Duplicate}
		if ack.Stream != f.stream { // The subject has moved.
			r.streams.forget(f.stream)
		}
		telemetry.End(f.span, "sent", nil)
		f.probe(ctx, probe.AfterPublish)
	case err := <-f.ack.Err():
		r.failed(js, f.outgoing, err)
		telemetry.End(f.span, "unsent", err)
	}
}

// failed sorts a failed publish. A refusal describes this copy only, so it never
// clears a doubt.
func (r *Relay) failed(js jetstream.JetStream, m *outgoing, err error) {
	const (
		messageTooLarge, headerTooLarge = 10054, 10097
		sealed                          = 10109
		storeFailed                     = 10077 // among other things, a full stream
	)
	err = fmt.Errorf("publish to stream %s: %w", m.stream, err)
	var code jetstream.ErrorCode
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok {
		code = apiErr.ErrorCode
	}
	switch {
	case errors.Is(err, nats.ErrMaxPayload), code == messageTooLarge, code == headerTooLarge:
		m.problem = &problem{store.ReasonTooLarge, err}
		return
	case code == sealed, code == storeFailed:
		m.problem = &problem{store.ReasonRefused, err}
	case errors.Is(err, jetstream.ErrNoStreamResponse), errors.Is(err, nats.ErrReconnectBufExceeded):
		m.problem = noAnswer(js, err) // Nothing was listening, or nothing was sent.
	case code != 0:
		m.problem, m.inDoubt = &problem{store.ReasonRefused, err}, true
	default:
		m.problem, m.inDoubt = noAnswer(js, err), true
	}
	r.streams.forget(m.stream)
}

func (m *outgoing) probe(ctx context.Context, step probe.Step) {
	probe.At(ctx, probe.Event{Step: step, Identity: m.row.Identity, Name: m.row.Message.Subject})
}
