package relay

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message"
)

// mostLogged is how many stuck messages of one batch get a line in the log.
const mostLogged = 10

// settle commits "sent", and gives back the rest. If it cannot, the claims lapse
// and the messages are in doubt.
func (r *Relay) settle(ctx context.Context, chains []chain) (settled bool) {
	var sent []Sent
	var unsent []Unsent
	var unverified, stuck int
	for _, c := range chains {
		first := c.firstUnsent()
		for _, m := range c {
			if m.sent != nil {
				sent = append(sent, *m.sent)
				if m.sent.Unverified {
					unverified++
					r.Logger.Warn("semel: published with no proof that it is the only copy", "key", m.row.Identity.Key, "stream", m.sent.Stream)
				}
				continue
			}
			u := giveBack(m, m == first)
			unsent = append(unsent, u)
			if u.Reason != "" {
				stuck++
				r.reportStuck(ctx, u, stuck <= mostLogged)
			}
		}
	}
	r.noteBlocked(stuck)
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	r.Telemetry.CountSent(ctx, len(sent), unverified)
	doubted, err := SettleOutgoing(ctx, r.DB, sent, unsent)
	if err != nil {
		doubted, err = SettleOutgoing(ctx, r.DB, sent, unsent) // The connection may only have been stale.
	}
	if err != nil {
		_ = r.health.Set(fmt.Errorf("mark messages sent: %w", err))
	}
	for _, s := range sent {
		r.floors.Sent(s.Row)
	}
	r.reportDoubled(ctx, doubted)
	r.late.note(chains, err != nil, r.Lease)
	r.countLateCopies(ctx)
	wasStuck := func(s Sent) bool { return s.Row.Failures > 0 }
	othersMayFollow := slices.ContainsFunc(chains, chain.ordered) || slices.ContainsFunc(sent, wasStuck)
	if len(unsent) > 0 || othersMayFollow {
		r.Wake()
	}
	return err == nil
}

// giveBack says when a message is tried again. Only the first of a chain to fail is
// stuck. The rest wait for it, and follow at once.
func giveBack(m *outgoing, first bool) Unsent {
	u := Unsent{Row: m.row, Untouched: !m.inDoubt, Unanswered: m.unanswered}
	switch p := m.problem; {
	case p == nil:
	case p.fenceWait > 0:
		u.AwaitsFence, u.RetryIn = true, p.fenceWait
	case first && p.reason != "":
		u.Reason, u.Error, u.BlocksSubject = p.reason, p.err.Error(), !p.ownFault
		u.RetryIn = pace.Nth(250*time.Millisecond, 30*time.Second, m.row.Failures+1)
	}
	return u
}

func (r *Relay) reportStuck(ctx context.Context, u Unsent, mayLog bool) {
	r.Telemetry.CountStuck(ctx, u.Reason)
	failures := u.Row.Failures
	powerOfTwo := failures&(failures-1) == 0
	if mayLog && powerOfTwo {
		r.Logger.Warn("semel: an outgoing message is stuck", "key", u.Row.Identity.Key, "subject", u.Row.Message.Subject,
			"reason", u.Reason, "error", u.Error)
	}
}

// lateCopies is the unfenced publishes that another relay may have repeated without
// knowing of them. They are kept until Postgres has counted them.
type lateCopies struct {
	mu     sync.Mutex
	copies []LateCopy
}

// maxLateCopies is all that a relay can have in flight when it freezes or is cut off.
const maxLateCopies = maxBatches*batchSize + fastPathRows

func (l *lateCopies) note(chains []chain, unsettled bool, lease time.Duration) {
	var copies []LateCopy
	for m := range (&batch{chains: chains}).messages() {
		late := LateCopy{Row: &message.Outgoing{ID: m.row.ID, CreatedAt: m.row.CreatedAt, Place: m.row.Place}, Claimed: m.until.Add(-lease)}
		switch {
		case m.unanswered && (unsettled || m.lapsed()):
			copies = append(copies, late)
		// Of two relays that both store a copy, the second to settle finds the other's sequence.
		case m.sent != nil && m.sent.Own && (m.overtaken || m.inDoubt) && !m.to.fenced():
			late.Sequence = m.sent.Sequence
			copies = append(copies, late)
		}
	}
	l.add(copies)
}

func (l *lateCopies) add(copies []LateCopy) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.copies = append(l.copies, copies[:min(len(copies), maxLateCopies-len(l.copies))]...)
}

func (l *lateCopies) take() []LateCopy {
	l.mu.Lock()
	defer l.mu.Unlock()
	copies := l.copies
	l.copies = nil
	return copies
}

func (r *Relay) countLateCopies(ctx context.Context) {
	copies := r.late.take()
	if len(copies) == 0 {
		return
	}
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	marked, err := CountLateCopies(ctx, r.DB, copies)
	if err != nil {
		r.late.add(copies)
		return
	}
	r.reportDoubled(ctx, marked)
}

// reportDoubled is for messages that were counted as sent, and have turned out to be unverified.
func (r *Relay) reportDoubled(ctx context.Context, messages int) {
	if messages > 0 {
		r.Telemetry.CountSent(ctx, 0, messages)
		r.Logger.Warn("semel: one relay took over messages that another was publishing, so they may be stored twice", "messages", messages)
	}
}
