package relay

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// When Postgres loses commits, the streams keep what those had sent. A task that runs again sends the
// same under a new id, and a message that comes back with the outbox does not know that it has left.
// So the first copy is looked for by its key and its content.

// findLostCopies marks as sent the messages that were published in commits which Postgres has lost.
func (r *Relay) findLostCopies(ctx context.Context, b *batch) {
	var messages []*outgoing
	byStream := map[string][]*outgoing{}
	for m := range b.messages() {
		// A waiting parent or caller hears of a task that has ended only through a duplicate.
		awaited := m.row.MustBeHeard() || telemetry.Header(m.row.Message.Header, message.HeaderReplyTo) != ""
		if m.open() && m.to.Stream != "" && !awaited {
			messages, byStream[m.to.Stream] = append(messages, m), append(byStream[m.to.Stream], m)
		}
	}
	if len(messages) == 0 {
		return
	}
	r.keepingClaim(ctx, b, func(ctx context.Context) {
		switch lost, err := r.lostTime(ctx, rowsOf(messages)); {
		case ctx.Err() != nil, pg.Outage(err):
			giveUp(messages, lapsed)
		case err != nil:
			giveUp(messages, noAnswer(b.js, fmt.Errorf("ask Postgres whether it has lost commits: %w", err)))
		case !lost.until.IsZero():
			r.searchEach(ctx, b, byStream, func(ctx context.Context, js jetstream.JetStream, stream string, messages []*outgoing) error {
				return r.searchLostTime(ctx, js, stream, lost, messages)
			})
		}
	})
}

func (r *Relay) lostTime(ctx context.Context, rows []*message.Outgoing) (timeSpan, error) {
	if r.CheckForLoss != nil { // It may fail until the outbox is shorter, so the messages go on.
		r.CheckForLoss(ctx)
	}
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	return readLostTime(ctx, r.DB, rows)
}

// firstCopy is where a stream has a message's key and content.
type firstCopy struct {
	*outgoing
	sequence uint64
}

func (r *Relay) searchLostTime(ctx context.Context, js jetstream.JetStream, name string, lost timeSpan, messages []*outgoing) error {
	stream, err := js.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) { // It is another account's.
		return nil
	}
	if err != nil {
		return err
	}
	index, err := r.lost.of(ctx, js, stream.CachedInfo(), lost, r.Logger)
	if err != nil {
		return err
	}
	copies := make([]firstCopy, len(messages))
	comparing, bounded := errgroup.WithContext(ctx)
	comparing.SetLimit(sideBySide(js))
	for i, m := range messages {
		if sequence := index.find(m.row.Identity); sequence > 0 {
			comparing.Go(func() error {
				stored, err := broker.Next(bounded, js, name, sequence, ">")
				if stored != nil && stored.Sequence == sequence && isCopy(stored, m.row) {
					copies[i] = firstCopy{m, sequence}
				}
				return err
			})
		}
	}
	if err := comparing.Wait(); err != nil {
		return err
	}
	copies, err = r.withoutSpent(ctx, js, name, slices.DeleteFunc(copies, func(c firstCopy) bool { return c.outgoing == nil }))
	for _, c := range copies {
		c.sent, c.inDoubt = &Sent{Row: c.row, Stream: name, Sequence: c.sequence}, false
	}
	return err
}

// isCopy is false if the rerun has come to other content, of which consumers must hear.
func isCopy(stored *broker.Stored, row *message.Outgoing) bool {
	return stored.HasKey(row.Identity.Scope, row.Identity.Key) &&
		stored.Message.Subject == row.Message.Subject && bytes.Equal(stored.Message.Payload, row.Message.Payload)
}

// withoutSpent leaves out the copies that a consumer of this schema has acked and has no record of.
// It has lost their tasks too, and a second copy runs them whether or not its durable is rewound.
func (r *Relay) withoutSpent(ctx context.Context, js jetstream.JetStream, stream string, copies []firstCopy) ([]firstCopy, error) {
	if len(copies) == 0 {
		return nil, nil
	}
	takers, err := readTakers(ctx, r.DB, stream)
	if err != nil {
		return nil, err
	}
	for _, t := range takers {
		var acked []*message.Outgoing
		floor := ackFloor(ctx, js, stream, t.Durable) // A commit comes before its ack, so this is asked first.
		for _, c := range copies {
			takes := slices.ContainsFunc(t.Subjects, func(pattern string) bool { return subject.Covers(pattern, c.subject()) })
			if takes && c.sequence <= floor {
				acked = append(acked, c.row)
			}
		}
		missing, err := missingTasks(ctx, r.DB, t.Name, acked)
		if err != nil {
			return nil, err
		}
		copies = slices.DeleteFunc(copies, func(c firstCopy) bool { return missing[schema.TaskID(t.Name, c.row.Identity)] })
	}
	return copies, nil
}

// ackFloor takes all for acked if the durable does not answer: a second copy does less harm than none.
func ackFloor(ctx context.Context, js jetstream.JetStream, stream, durable string) uint64 {
	ctx, cancel := context.WithTimeout(ctx, broker.APIWait)
	defer cancel()
	consumer, err := js.Consumer(ctx, stream, durable)
	if err != nil {
		return math.MaxUint64
	}
	return broker.AckedThrough(consumer.CachedInfo())
}
