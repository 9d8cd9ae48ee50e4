package relay

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/schema"
)

// The server may map a subject before any stream sees it, so the streams' lists of
// subjects only predict where a message lands. Where a wrong prediction would strand
// a message or store it twice, the relay asks with a publish that stores nothing.

// unrouted reports whether no stream lists the message's subject.
func (m *outgoing) unrouted() bool {
	return m.problem != nil && m.problem.reason == schema.ReasonNoStream
}

// routeUnlisted looks for a stream behind each subject that none lists. Its probes
// are empty: a plain subscriber must not get the message anew with each try.
func (r *Relay) routeUnlisted(ctx context.Context, b *batch) {
	bySubject := map[string][]*outgoing{}
	for m := range b.messages() {
		if m.unrouted() {
			bySubject[m.subject()] = append(bySubject[m.subject()], m)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, min(r.conn.ackWait, 2*time.Second))
	defer cancel()
	var probes sync.WaitGroup
	for subject, messages := range bySubject {
		probes.Go(func() {
			if stream, err := broker.Locate(ctx, b.js.Conn(), nats.Msg{Subject: subject}); err == nil {
				r.streams.route(subject, stream)
				giveUp(messages, rerouted)
			}
		})
	}
	probes.Wait()
}

// confirmRoutes checks that the messages in doubt which were not found were looked
// for in the right stream. Its probes are the messages themselves, which a plain
// subscriber is about to get again in any case.
func (r *Relay) confirmRoutes(ctx context.Context, b *batch) {
	bySubject := map[string][]*outgoing{}
	for m := range b.messages() {
		if m.inDoubt && m.open() {
			bySubject[m.subject()] = append(bySubject[m.subject()], m)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, r.conn.ackWait)
	defer cancel()
	var probes sync.WaitGroup
	for subject, messages := range bySubject {
		probes.Go(func() {
			stream, err := broker.Locate(ctx, b.js.Conn(), *messages[0].message())
			if errors.Is(err, nats.ErrMaxPayload) {
				stream, err = broker.Locate(ctx, b.js.Conn(), nats.Msg{Subject: subject})
			}
			if nobodyListened(err) {
				r.streams.forgetRoute(subject)
			}
			if err != nil {
				giveUp(messages, noAnswer(b.js, fmt.Errorf("publish a probe to %s, to learn its stream: %w", subject, err)))
				return
			}
			for _, m := range messages {
				if m.to.Stream != stream {
					r.streams.route(subject, stream)
					m.problem = rerouted // The next try searches that stream too.
				}
			}
		})
	}
	probes.Wait()
}
