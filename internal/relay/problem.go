package relay

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/schema"
)

// problem is why a message was not stored.
type problem struct {
	// reason is empty if the message is not stuck: NATS as a whole is away, or the
	// relay must try again for a cause of its own.
	reason schema.Reason
	err    error
	// ownFault is set if other messages on the subject may do better.
	ownFault bool
	// fenceWait is how long the stream may still commit an earlier relay's batch.
	fenceWait time.Duration
}

var (
	lapsed     = &problem{err: errors.New("the relay's claim ran out")}
	silentLink = &problem{err: errors.New("the connection to NATS has gone silent")}
	rerouted   = &problem{err: errors.New("the subject leads to another stream than was thought")}
)

var errOnlyIDKnown = errors.New("it knows the message's id but has not stored it: " +
	"an earlier try was refused or waits for a quorum, and the id stays for the duplicate window")

func noAnswer(js jetstream.JetStream, err error) *problem {
	if !js.Conn().IsConnected() {
		return &problem{err: err}
	}
	return &problem{reason: schema.ReasonNoAnswer, err: err}
}

// The server's error codes that the client has no name for.
const (
	codeMessageTooLarge jetstream.ErrorCode = 10054
	codeStoreFailed     jetstream.ErrorCode = 10077
	codeHeaderTooLarge  jetstream.ErrorCode = 10097
	codeSealed          jetstream.ErrorCode = 10109
	codeBatchIncomplete jetstream.ErrorCode = 10176
	codeBatchDuplicate  jetstream.ErrorCode = 10201
)

// streamFull has the descriptions of codeStoreFailed that prove that nothing was
// stored. The code also stands for a store that closed, perhaps after writing, or
// on a leader whose followers have the message.
var streamFull = []string{"maximum messages exceeded", "maximum bytes exceeded", "maximum messages per subject exceeded"}

// fate is what a failed publish says about its copy.
type fate int

const (
	notStored   fate = iota
	maybeStored      // the stream has answered, and not clearly
	maybeOnWire      // nothing has answered
)

// judge sorts a failed publish.
func judge(js jetstream.JetStream, err error) (*problem, fate) {
	refusal, answered := errors.AsType[*jetstream.APIError](err)
	tooLarge := &problem{reason: schema.ReasonTooLarge, err: err, ownFault: true}
	refused := &problem{reason: schema.ReasonRefused, err: err}
	switch {
	case errors.Is(err, nats.ErrMaxPayload):
		return tooLarge, notStored
	case nobodyListened(err), errors.Is(err, nats.ErrReconnectBufExceeded):
		return noAnswer(js, err), notStored
	case errors.Is(err, errOnlyIDKnown):
		return refused, maybeStored
	case !answered:
		return noAnswer(js, err), maybeOnWire
	}
	switch refusal.ErrorCode {
	case codeMessageTooLarge, codeHeaderTooLarge:
		return tooLarge, notStored
	case codeSealed:
		return refused, notStored
	case codeStoreFailed:
		if refusal.Description == "message too large" {
			return tooLarge, notStored
		}
		if slices.Contains(streamFull, refusal.Description) {
			return refused, notStored
		}
	}
	return refused, maybeStored
}

func nobodyListened(err error) bool {
	return errors.Is(err, jetstream.ErrNoStreamResponse) || errors.Is(err, nats.ErrNoResponders)
}

// failed records a failed publish. A refusal describes this copy only, so it never
// clears a doubt.
func (r *Relay) failed(js jetstream.JetStream, m *outgoing, err error) {
	p, fate := judge(js, fmt.Errorf("publish to stream %s: %w", m.to.Stream, err))
	m.problem = p
	m.inDoubt = m.inDoubt || fate != notStored
	m.unanswered = fate == maybeOnWire && !m.to.fenced()
	if nobodyListened(err) {
		r.streams.forgetRoute(m.subject())
	}
	if !p.ownFault {
		r.streams.forget(m.to.Stream)
	}
}
