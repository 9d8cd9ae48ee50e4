package relay

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/schema"
)

// claim commits "sending" for the messages that are due.
func (r *Relay) claim(ctx context.Context, js jetstream.JetStream) (*batch, *Offer, error) {
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	// While batches are mostly of messages that cannot go, every other one is taken
	// from the far end, where a new message is.
	clogged := r.clogged.Swap(false)
	r.nextOffer.Newest = clogged && !r.nextOffer.Newest
	r.nextOffer.Limit = r.limit.get()
	_ = r.floors.Raise(ctx, r.DB) // Lower floors only cost time.
	offer, err := OfferOutgoing(ctx, r.DB, r.nextOffer)
	if err != nil {
		return nil, nil, fmt.Errorf("read the outbox: %w", err)
	}
	r.nextOffer.LongLines = offer.LongLines
	r.noteBlocked(offer.PutOff)
	b := r.address(ctx, js, offer)
	until := r.usableUntil()
	if err := offer.Claim(ctx, r.Lease); err != nil {
		r.limit.adjust(time.Now().Before(until))
		return nil, nil, fmt.Errorf("claim messages: %w", err)
	}
	b.extend(until)
	return b, offer, nil
}

// noteBlocked is told how many messages of a batch could not go.
func (r *Relay) noteBlocked(n int) {
	if n >= batchSize/2 {
		r.clogged.Store(true)
	}
}

// address finds each message's destination, and notes where that stream stands.
func (r *Relay) address(ctx context.Context, js jetstream.JetStream, offer *Offer) *batch {
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, r.lookupWait())
	defer cancel()
	b := &batch{js: js}
	problems := map[string]*problem{}
	for _, rows := range offer.Chains {
		var c chain
		for _, row := range rows {
			m := &outgoing{row: row, inDoubt: row.SearchFrom.Stream != "", problem: problems[row.Message.Subject]}
			if err := offer.Unreadable[row.ID]; err != nil {
				m.problem = &problem{reason: schema.ReasonRefused, err: err, ownFault: true}
			}
			// A question that starts late would time out, and its messages count as stuck.
			if time.Since(began) > r.lookupWait()/2 {
				cancel()
			}
			if m.problem == nil {
				readSince := began.Add(-positionFresh)
				if row.MustBeHeard() { // Its stream may just have been made anew, as one that would drop it.
					readSince = began
				}
				m.to, m.problem = r.streams.findUnlessSilent(ctx, js, m.subject(), readSince)
				problems[m.subject()] = m.problem
			}
			if !m.inDoubt { // Otherwise an earlier copy would lie before the new position.
				row.SearchFrom = m.to.StreamPosition
			}
			c = append(c, m)
		}
		b.chains = append(b.chains, c)
	}
	return b
}

// lookupWait bounds the questions to the broker before a publish. Rows may be locked
// meanwhile, and Postgres allows a lease of silence.
func (r *Relay) lookupWait() time.Duration { return min(r.Lease/2, 2*time.Second) }

// usableUntil is how long a claim that is about to be written may be acted on.
// The margin is for a publish that is on its way when another relay takes over.
func (r *Relay) usableUntil() time.Time { return time.Now().Add(r.Lease * 3 / 4) }

// renewIfDue is for long chains, which take a round trip for each message. Given back,
// those of their messages that are in doubt would need another search.
func (r *Relay) renewIfDue(ctx context.Context, b *batch) {
	if left := time.Until(b.chains[0][0].until); left < 0 || left > r.Lease/2 || r.stopping.Load() {
		return
	}
	until := r.usableUntil()
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	if held, err := renewOutgoing(ctx, r.DB, rowsOf(slices.Collect(b.messages())), r.Lease); err == nil && held {
		b.extend(until)
	}
}

// keepClaim renews a claim until ctx ends, and returns how long it is usable. lost must end ctx.
func (r *Relay) keepClaim(ctx context.Context, lost func(), rows []*message.Outgoing, until time.Time) time.Time {
	pace.Every(ctx, r.Lease/4, func() {
		next := r.usableUntil()
		bounded, cancel := r.bounded(ctx)
		defer cancel()
		switch held, err := renewOutgoing(bounded, r.DB, rows, r.Lease); {
		case err != nil:
		case held:
			until = next
		default:
			until = time.Time{}
			lost()
		}
	})
	return until
}
