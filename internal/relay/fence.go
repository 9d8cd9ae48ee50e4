package relay

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.opentelemetry.io/otel/trace"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
)

// A fence makes the broker refuse a relay that has been taken over. The relay
// stages its messages in an atomic batch, asks Postgres whether they are still its
// own, and only then commits. The server drops a batch that has been silent for its
// timeout. So a successor that waits that long finds the copy, or there will never
// be one.

// fencedBatchSize is the server's default limit on an atomic batch.
const fencedBatchSize = 1000

const (
	headerBatchID       = "Nats-Batch-Id"
	headerBatchSequence = "Nats-Batch-Sequence"
	headerBatchCommit   = "Nats-Batch-Commit"
)

// awaitFences gives back the messages in doubt that an earlier relay could still commit.
func awaitFences(b *batch) {
	const margin = time.Second // for the server's timer, and a commit that is being replicated
	for m := range b.messages() {
		if m.open() && m.inDoubt && m.to.fenced() && !m.row.FencePassed {
			m.problem = &problem{err: errors.New("an earlier relay's batch may still commit"), fenceWait: m.to.fence + margin}
		}
	}
}

// publishFenced stores all of the messages or none. If the stream refuses them, it
// tries each half, until the message to blame is alone.
func (r *Relay) publishFenced(ctx context.Context, js jetstream.JetStream, messages []*outgoing) {
	for _, m := range messages {
		m.reach(ctx, probe.BeforePublish)
	}
	spans := make([]trace.Span, len(messages))
	for i, m := range messages {
		spans[i] = r.Telemetry.StartSend(ctx, m.row.Consumer, m.row.ID, &m.row.Message)
	}
	answer, err := r.stageAndCommit(ctx, js, messages)
	failure, outcome := err, "unsent"
	if answer.Error != nil {
		failure = answer.Error
	} else if err == nil {
		outcome = "sent"
	}
	for _, span := range spans {
		telemetry.End(span, outcome, failure)
	}

	_, uncommitted := errors.AsType[notCommitted](err)
	refused := answer.Error != nil || errors.Is(err, nats.ErrMaxPayload)
	switch half := len(messages) / 2; {
	case failure == nil:
		for i, m := range messages { // The ack has the last sequence, and a batch leaves no gap.
			r.acked(ctx, m, jetstream.PubAck{Stream: answer.Stream, Sequence: answer.Sequence - uint64(len(messages)-1-i)})
		}
	case errors.Is(err, lapsed.err):
		giveUp(messages, lapsed)
	case refused && half > 0 && (uncommitted || refusedWhole(js, answer.Error)):
		r.publishFenced(ctx, js, messages[:half])
		r.publishFenced(ctx, js, messages[half:])
	case refused && half == 0 && answer.Stream != "" && answer.Stream != messages[0].to.Stream:
		r.streams.route(messages[0].subject(), answer.Stream)
		messages[0].problem = rerouted
	case answer.Error != nil && answer.Error.ErrorCode == codeBatchDuplicate:
		r.confirmDuplicate(ctx, js, messages[0])
	default:
		for _, m := range messages {
			wasInDoubt := m.inDoubt
			r.failed(js, m, failure)
			if uncommitted {
				m.inDoubt = wasInDoubt
			}
		}
	}
}

// refusedWhole reports whether the answer to a commit proves that nothing was stored.
func refusedWhole(js jetstream.JetStream, refusal *jetstream.APIError) bool {
	_, fate := judge(js, refusal)
	return fate == notStored || refusal.ErrorCode == codeBatchDuplicate || refusal.ErrorCode == codeBatchIncomplete
}

// notCommitted marks a failure before the commit was sent.
type notCommitted struct{ error }

func (e notCommitted) Unwrap() error { return e.error }

func (r *Relay) stageAndCommit(ctx context.Context, js jetstream.JetStream, messages []*outgoing) (broker.Answer, error) {
	id := pg.NewToken().String()
	answer, err := r.stage(ctx, js, id, messages)
	if err == nil && answer.Error != nil {
		err = answer.Error
	}
	if err == nil {
		err = r.checkClaim(ctx, messages)
	}
	if err != nil {
		return answer, notCommitted{err}
	}
	commit := &nats.Msg{Subject: messages[len(messages)-1].subject(), Header: nats.Header{
		headerBatchID: {id}, headerBatchSequence: {strconv.Itoa(len(messages) + 1)}, headerBatchCommit: {"eob"},
		broker.HeaderProbe: {"1"}, // No stream stores it, but a plain subscriber sees it.
	}}
	answer, err = r.request(ctx, js, commit)
	if err == nil && answer.Error == nil && answer.Stream == "" {
		err = broker.ErrNotAStream
	}
	return answer, err
}

// stage waits for the answer to the last message only. The server refuses that one
// if any before it is missing.
func (r *Relay) stage(ctx context.Context, js jetstream.JetStream, id string, messages []*outgoing) (broker.Answer, error) {
	numbered := func(i int) *nats.Msg {
		msg := messages[i].message()
		msg.Header = maps.Clone(msg.Header)
		msg.Header[headerBatchID], msg.Header[headerBatchSequence] = []string{id}, []string{strconv.Itoa(i + 1)}
		return msg
	}
	last := len(messages) - 1
	for i, m := range messages {
		if m.lapsed() {
			return broker.Answer{}, lapsed.err
		}
		if i == last {
			break
		}
		if err := js.Conn().PublishMsg(numbered(i)); err != nil {
			return broker.Answer{}, err
		}
	}
	return r.request(ctx, js, numbered(last))
}

// checkClaim asks Postgres, since the clock of a machine that was suspended may
// have stood still.
func (r *Relay) checkClaim(ctx context.Context, messages []*outgoing) error {
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	held, err := holdsOutgoing(ctx, r.DB, rowsOf(messages))
	if err != nil || !held {
		return errors.Join(lapsed.err, err)
	}
	return nil
}

// confirmDuplicate asks where a message is whose id the stream remembers, which a
// refused batch does not say.
func (r *Relay) confirmDuplicate(ctx context.Context, js jetstream.JetStream, m *outgoing) {
	asking, cancel := context.WithTimeout(ctx, r.conn.ackWait)
	defer cancel()
	answer, err := broker.Recall(asking, js.Conn(), *m.message())
	if err == nil && answer.Duplicate && provesStored(answer.PubAck) {
		r.acked(ctx, m, answer.PubAck)
		return
	}
	m.inDoubt = true
	m.problem = noAnswer(js, fmt.Errorf("stream %s knows the message's id, and did not confirm that it stored it", m.to.Stream))
}

func (r *Relay) request(ctx context.Context, js jetstream.JetStream, msg *nats.Msg) (broker.Answer, error) {
	ctx, cancel := context.WithTimeout(ctx, r.conn.ackWait)
	defer cancel()
	return broker.Publish(ctx, js.Conn(), msg)
}
