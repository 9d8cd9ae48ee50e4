package relay

import (
	"context"
	"iter"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
)

// outgoing is a claimed row on its way.
type outgoing struct {
	row *message.Outgoing
	to  destination
	// log is set if the worker has handed it over.
	log *workerLog
	// until is when the claim may no longer be acted on.
	until time.Time
	// inDoubt is set if a copy may have left a relay and may be stored.
	inDoubt bool
	// unproven is set if the search could not rule out an earlier copy.
	unproven bool
	// unanswered is set if this relay's copy left with no fence, and may still arrive.
	unanswered bool
	// overtaken is set if this relay's copy was stored after another may have taken the message.
	overtaken bool

	sent    *Sent
	problem *problem
}

// open reports whether the message is neither sent nor given up for this try.
func (m *outgoing) open() bool { return m.sent == nil && m.problem == nil }

func (m *outgoing) lapsed() bool { return time.Now().After(m.until) }

func (m *outgoing) subject() string { return m.row.Message.Subject }

// message has no Nats-Expected-Stream: that is stored with the message, and a stream
// that this one republishes into would refuse the copy without a word.
func (m *outgoing) message() *nats.Msg {
	msg := &nats.Msg{Subject: m.subject(), Header: m.row.Message.Header, Data: m.row.Message.Payload}
	msg.Header[jetstream.MsgIDHeader] = []string{m.row.ID.String()}
	return msg
}

func (m *outgoing) reach(ctx context.Context, step probe.Step) {
	probe.At(ctx, probe.Event{Step: step, Identity: m.row.Identity, Name: m.subject()})
}

// chain is messages to be published in order.
type chain []*outgoing

func (c chain) firstUnsent() *outgoing {
	if i := slices.IndexFunc(c, func(m *outgoing) bool { return m.sent == nil }); i >= 0 {
		return c[i]
	}
	return nil
}

func (c chain) ordered() bool { return c[0].row.OrderingKey != "" }

// batch is chains that were claimed together.
type batch struct {
	js     jetstream.JetStream
	chains []chain
}

func (b *batch) messages() iter.Seq[*outgoing] {
	return func(yield func(*outgoing) bool) {
		for _, c := range b.chains {
			for _, m := range c {
				if !yield(m) {
					return
				}
			}
		}
	}
}

func (b *batch) ranOutOfTime() bool {
	for m := range b.messages() {
		if m.problem == lapsed {
			return true
		}
	}
	return false
}

func (b *batch) extend(until time.Time) {
	for m := range b.messages() {
		m.until = until
	}
}

// split parts the chains by what must happen before they can be published, so that
// those which need nothing wait for nothing. Nor does a message wait for the search of
// another stream: a late copy could arrive meanwhile, and its window pass.
func (b *batch) split() []*batch {
	type needs struct {
		search       string // the stream
		probe, fence bool
	}
	var parts []*batch
	byNeeds := map[needs]*batch{}
	for _, c := range b.chains {
		var n needs
		for _, m := range c {
			if m.inDoubt {
				n.search = m.row.SearchFrom.Stream
			}
			n.probe, n.fence = n.probe || m.unrouted(), n.fence || m.to.fenced()
		}
		if byNeeds[n] == nil {
			byNeeds[n] = &batch{js: b.js}
			parts = append(parts, byNeeds[n])
		}
		byNeeds[n].chains = append(byNeeds[n].chains, c)
	}
	return parts
}

func rowsOf(messages []*outgoing) []*message.Outgoing {
	rows := make([]*message.Outgoing, len(messages))
	for i, m := range messages {
		rows[i] = m.row
	}
	return rows
}

func giveUp(messages []*outgoing, p *problem) {
	for _, m := range messages {
		m.problem = p
	}
}
