package task

import (
	"context"
	"fmt"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// commit parks the tasks that have a decision, and then sends the finished keys,
// the outgoing messages and COMMIT in one round trip.
func (s *session) commit(ctx context.Context) *failure {
	e := s.e
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	if err := s.announceEndings(ctx); err != nil {
		return s.fail(committing, err)
	}
	if s.mustPart.Load() {
		return s.fail(running, errMustPart)
	}
	if f := s.writeDecisions(ctx); f != nil {
		return f
	}
	if err := s.restoreRole(ctx); err != nil {
		return s.fail(committing, err)
	}
	var outgoing []*message.Outgoing
	for _, seat := range s.seats {
		if seat.run != nil {
			outgoing = append(outgoing, seat.run.outgoing...)
		}
	}
	committed := false
	if len(outgoing) > 0 && e.Relay != nil {
		handOver := e.Relay.Reserve(outgoing)
		defer func() { handOver(committed) }()
	}
	b := s.closing(outgoing)

	s.probe(ctx, probe.BeforeCommit)
	if err := s.sendCommit(ctx, b); err != nil {
		return s.fail(committing, fmt.Errorf("commit: %w", err))
	}
	s.probe(ctx, probe.AfterCommit)
	committed = true
	for _, seat := range s.seats {
		seat.logParked(ctx, e.Logger)
		if seat.awaited() || seat.decision != nil && len(seat.decision.waits) > 0 {
			announceWakeups(e.DB.Schema())
		}
	}
	return nil
}

// closing finishes the keys of the tasks that have run, enqueues their messages and
// ends their leases.
func (s *session) closing(outgoing []*message.Outgoing) *pg.Batch {
	if s.leasing {
		return s.putLeases()
	}
	var keys []Finish
	var answers []journal.Answer
	handoffs := map[pg.ID][]string{}
	for _, seat := range s.seats {
		if seat.run == nil {
			continue
		}
		ending, why := seat.ending()
		if seat.awaited() {
			answers = append(answers, journal.ChildEnding(seat.Identity, ending, seat.run.result, why))
		}
		if hops := seat.run.handoffs(); len(hops) > 0 {
			handoffs[seat.id] = hops
		}
		seat.result = Result{Outcome: Done, Ending: ending, Value: seat.run.result}
		keys = append(keys, Finish{ID: seat.id, Ending: ending, Attempts: seat.attempt(), Result: seat.run.result})
	}
	if len(keys) == 1 && s.seats[0].lease == nil && len(answers)+len(handoffs) == 0 && !s.hasRepeatedChildren() {
		return quickClosing(s.e.DB, keys[0], outgoing, s.e.Lease)
	}
	b := closing(s.e.DB)
	if len(keys) > 0 {
		queueFinishes(b, keys)
	}
	if len(answers) > 0 {
		journal.SettleAnswers(b, answers)
	}
	for id, hops := range handoffs {
		handedOn(b, id, hops)
	}
	message.Enqueue(b, outgoing, s.e.Lease)
	s.answerRepeatedChildren(b)
	s.endLeases(b)
	return b
}
