package task

import (
	"context"
	"errors"
	"fmt"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

var errUnanswered = errors.New("the commit has had no answer")

// commit parks the tasks that have a decision, and then sends the finished keys,
// the outgoing messages and COMMIT in one round trip.
func (tr *transaction) commit(ctx context.Context) *failure {
	e := tr.e
	ctx, cancel := e.Detached(ctx)
	defer cancel()
	if err := tr.announceEndings(ctx); err != nil {
		return tr.fail(committing, err)
	}
	if tr.mustPart.Load() {
		return tr.fail(running, errMustPart)
	}
	if f := tr.writeDecisions(ctx); f != nil {
		return f
	}
	if err := tr.restoreRole(ctx); err != nil {
		return tr.fail(committing, err)
	}
	var outgoing []*message.Outgoing
	for _, t := range tr.tasks {
		if t.run != nil {
			outgoing = append(outgoing, t.run.outgoing...)
		}
	}
	fate := errUnanswered
	if len(outgoing) > 0 && e.Relay != nil {
		handOver := e.Relay.Reserve(outgoing)
		defer func() { handOver(fate) }()
	}
	b := tr.closing(outgoing)

	tr.probe(ctx, probe.BeforeCommit)
	if err := tr.sendCommit(ctx, b); err != nil {
		fate = err
		return tr.fail(committing, fmt.Errorf("commit: %w", err))
	}
	tr.probe(ctx, probe.AfterCommit)
	fate = nil
	for _, t := range tr.tasks {
		t.logParked(ctx, e.Logger)
		if t.decision != nil && (t.decision.line.Name != "" || t.lastReason() == schema.ReasonLimited) {
			e.Ledger.LineChanged()
		}
		if t.awaited() || t.decision != nil && len(t.decision.waits) > 0 {
			announceWakeups(e.DB.Schema())
		}
	}
	return nil
}

// closing finishes the keys of the tasks that have run, enqueues their messages and
// ends their leases.
func (tr *transaction) closing(outgoing []*message.Outgoing) *pg.Batch {
	if tr.leasing {
		return tr.putLeases()
	}
	var keys []Finish
	var answers []journal.Answer
	handoffs := map[pg.ID][]*message.Outgoing{}
	for _, t := range tr.tasks {
		if t.run == nil {
			continue
		}
		ending, why := t.ending()
		if t.mayBeAwaited() {
			answers = append(answers, journal.ChildEnding(t.Identity, ending, t.run.result, why))
		}
		if hops := t.run.handoffs(); len(hops) > 0 {
			handoffs[t.id] = hops
		}
		t.result = Result{Outcome: Done, Ending: ending, Value: t.run.result}
		keys = append(keys, Finish{ID: t.id, Ending: ending, Attempts: t.attempt(), Result: t.run.result})
	}
	if len(keys) == 1 && tr.tasks[0].lease == nil && len(answers)+len(handoffs) == 0 && !tr.hasRepeatedChildren() {
		return quickClosing(tr.e.DB, keys[0], outgoing)
	}
	b := closing(tr.e.DB)
	if len(keys) > 0 {
		queueFinishes(b, keys)
	}
	if len(answers) > 0 {
		journal.SettleAnswers(b, answers)
	}
	for id, hops := range handoffs {
		handedOn(b, id, hops)
	}
	message.Enqueue(b, outgoing)
	tr.answerRepeatedChildren(b)
	tr.endLeases(b)
	return b
}
