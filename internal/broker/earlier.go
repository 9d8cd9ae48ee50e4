package broker

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/schema"
)

// A durable whose filter is widened does not go back for the messages that it has passed over.
// So the feed reads those from the stream itself, and delivers them before it pulls. Any that
// the durable or another copy delivers too are duplicates.

const (
	// earlierDeliveries is high enough for a task's crashes to be counted in Postgres. The broker
	// counts nothing of these messages, and one that kills its process would come for ever.
	earlierDeliveries = 4
	// earlierSlice is how long the feed looks for one before it makes a pull.
	earlierSlice = time.Second
	// mostListed is how many subjects are worth a question each, in place of their wildcard.
	mostListed = 100
)

// earlier is the feed's way to those messages.
type earlier struct {
	health pace.Health
	// covered is the subjects on which the durable has passed over nothing, and goal what
	// that becomes once the walk has ended and all its messages are acked.
	covered, goal []string
	record        func(ctx context.Context, covered []string) error
	walk          *Walk
	last          uint64
	retryAt       time.Time

	mu   sync.Mutex
	owed map[*nats.Msg]*owedMessage
}

type owedMessage struct {
	schema.Message
	// due is zero while the receiver has the message.
	due time.Time
}

// Resume tells the feed, before Bind, on which subjects its durable has passed over nothing.
// It calls record when those change.
func (f *Feed) Resume(covered []string, record func(ctx context.Context, covered []string) error) {
	f.earlier.covered, f.earlier.record = covered, record
}

// planEarlier follows each look at the durable. had is its filter before that look changed it,
// which is less than was covered if two copies have widened it at once.
func (f *Feed) planEarlier(ctx context.Context, stream jetstream.Stream, had []string, durable *jetstream.ConsumerConfig) error {
	e, filter := &f.earlier, subject.Reduce(Filter(durable))
	recorded := slices.Equal(subject.Reduce(e.covered), filter)
	e.covered = subject.Intersect(e.covered, had)
	added := slices.DeleteFunc(slices.Clone(filter), func(pattern string) bool { return subject.AnyCovers(e.covered, pattern) })
	if recorded && len(added) == 0 || slices.Equal(filter, e.goal) {
		return nil
	}
	if durable.Metadata[OwnerKey] == "" { // Its earlier tasks may have run before Semel kept their keys.
		added = nil
	}
	var filters []string
	for _, pattern := range added {
		narrowed, err := uncovered(ctx, stream, pattern, e.covered)
		if err != nil {
			return err
		}
		filters = append(filters, narrowed...)
	}
	info, err := stream.Info(ctx)
	if err != nil {
		return err
	}
	e.goal, e.walk, e.last = filter, NewWalk(f.cfg.JetStream, f.cfg.Stream, filters, 1), info.State.LastSeq
	return nil
}

// uncovered keeps a walk off the messages that a new wildcard shares with the old filter, if
// the stream has few other subjects under it.
func uncovered(ctx context.Context, stream jetstream.Stream, pattern string, covered []string) ([]string, error) {
	if len(subject.Intersect([]string{pattern}, covered)) == 0 || stream.CachedInfo().State.NumSubjects > 100*mostListed {
		return []string{pattern}, nil
	}
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(pattern))
	if err != nil {
		return nil, err
	}
	others := slices.DeleteFunc(slices.Collect(maps.Keys(info.State.Subjects)), func(s string) bool { return subject.AnyCovers(covered, s) })
	if len(others) > mostListed {
		return []string{pattern}, nil
	}
	return others, nil
}

// deliverEarlier gives the receiver up to n of them, and reports whether there were any.
func (f *Feed) deliverEarlier(ctx context.Context, n int) bool {
	e := &f.earlier
	if e.goal == nil || time.Now().Before(e.retryAt) {
		return false
	}
	err := e.read(ctx, n-len(e.due()))
	due := e.due()
	for _, msg := range due[:min(n, len(due))] {
		if !f.receiver.Receive(msg, e.putOff(msg, time.Time{}), earlierDeliveries) {
			f.GiveBack(msg, BriefPull)
		}
	}
	if err == nil && e.walk == nil && e.settled() {
		if err = e.record(ctx, e.goal); err == nil {
			e.covered, e.goal = e.goal, nil
		}
	}
	if ctx.Err() == nil && e.health.Set(err) != nil {
		e.retryAt = time.Now().Add(2 * APIWait) // New tasks go on meanwhile.
	}
	return len(due) > 0
}

// read makes up to n more messages due.
func (e *earlier) read(ctx context.Context, n int) error {
	for start := time.Now(); n > 0 && e.walk != nil && time.Since(start) < earlierSlice; {
		m, err := e.walk.Next(ctx)
		switch {
		case err != nil:
			return fmt.Errorf("read stream %s: %w", e.walk.stream, err)
		case m == nil || m.Sequence > e.last:
			e.walk = nil
		case !subject.AnyCovers(e.covered, m.Subject):
			e.mu.Lock()
			e.owed[&nats.Msg{Subject: m.Subject, Header: m.Header, Data: m.Payload}] = &owedMessage{Message: *m, due: start}
			e.mu.Unlock()
			n--
		}
	}
	return nil
}

// due lists the messages to deliver now, in the order of the stream.
func (e *earlier) due() (due []*nats.Msg) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for msg, m := range e.owed {
		if !m.due.IsZero() && !m.due.After(time.Now()) {
			due = append(due, msg)
		}
	}
	slices.SortFunc(due, func(a, b *nats.Msg) int { return int(e.owed[a].Sequence - e.owed[b].Sequence) })
	return due
}

// putOff sets when a message is due, and returns it.
func (e *earlier) putOff(msg *nats.Msg, due time.Time) schema.Message {
	e.mu.Lock()
	defer e.mu.Unlock()
	m := e.owed[msg]
	if m == nil {
		return schema.Message{}
	}
	m.due = due
	return m.Message
}

func (e *earlier) ack(msg *nats.Msg) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.owed, msg)
}

func (e *earlier) settled() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.owed) == 0
}

// isEarlier reports whether a message was read from the stream, and so has nobody to answer.
func isEarlier(msg *nats.Msg) bool { return msg.Reply == "" }
