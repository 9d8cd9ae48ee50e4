package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// replay makes a run meet the failures that an earlier one went on from, so that it
// takes the same path.
//
// A failure is stored before the next step begins, with that step as its follower.
// It is fixed if a follower stands, or if the failure after it is fixed. The follower's
// own record says so, and therefore no crash can come between the two.
type replay struct {
	// writing is held while failures are stored. It comes before mu.
	writing sync.Mutex

	mu    sync.Mutex
	fixed map[place]failureRecord
	// tries counts the failures of each step, under its first place.
	tries map[place]int
	// met is the failures that the run has been given, in order.
	met []*failure
	// latest is the last of those, until a step that has followed it succeeds.
	latest   *failure
	unstored map[*failure]bool
	// trail is the acts that have succeeded or been replayed since the first failure.
	trail []trailMark
	// cancelled is the tries that the handler has cancelled, and has not gone on from.
	cancelled []*failure
	// waitedInVain is set once the replay of such a try has not been cancelled again.
	waitedInVain atomic.Bool
}

type trailMark struct {
	act    pg.ID
	branch *branch
}

// adoptFailures takes the failures of earlier runs. It releases those that they did not go on
// from, or a follower that succeeds in this run would fix them after all.
func (r *Run) adoptFailures(ctx context.Context, records []failureRecord) error {
	wentOn, fixed := goneOnFrom(records), map[place]failureRecord{}
	var released []failureRecord
	for _, record := range records {
		switch {
		case record.State != failureOpen:
		case wentOn[record.ID]:
			fixed[record.At] = record
		default:
			record.State = failureReleased
			released = append(released, record)
		}
	}
	r.replay.mu.Lock()
	r.replay.fixed, r.replay.tries, r.replay.unstored = fixed, map[place]int{}, map[*failure]bool{}
	r.replay.mu.Unlock()
	return r.storeFailures(ctx, released)
}

// goneOnFrom returns the failures from which a chain of followers leads to a step that stands.
func goneOnFrom(records []failureRecord) map[pg.ID]bool {
	before := map[pg.ID][]pg.ID{}
	var found []pg.ID
	for _, record := range records {
		for _, follower := range record.Followers {
			before[follower] = append(before[follower], record.ID)
		}
		if record.Followed {
			found = append(found, record.ID)
		}
	}
	wentOn := map[pg.ID]bool{}
	for ; len(found) > 0; found = found[1:] {
		if id := found[0]; !wentOn[id] {
			wentOn[id], found = true, append(found, before[id]...)
		}
	}
	return wentOn
}

func (r *Run) storeFailures(ctx context.Context, records []failureRecord) error {
	if len(records) == 0 {
		return nil
	}
	ctx, cancel := r.Borrow(ctx)
	defer cancel()
	err := storeFailures(ctx, r.DB, r.holder(), records)
	if pg.Code(err) == pg.CodeLeaseLost {
		return ErrLeaseLost
	}
	return err
}

// beginTry returns the place of a step's next try. If an earlier run has failed there, it
// also returns that failure, and the step must not be taken. formerIDs are the step's too.
func (r *Run) beginTry(ctx context.Context, step pg.ID, formerIDs ...pg.ID) (place, error) {
	at := place{step: step, within: frameOf(ctx).place()}
	if !r.isTask() {
		return at, nil
	}
	if err := r.load(ctx); err != nil {
		return at, err
	}
	at, f := r.nextTry(ctx, at, append(formerIDs, step))
	if f == nil {
		return at, nil
	}
	r.replay.awaitEnd(ctx, f)
	return at, f
}

// nextTry adds the try to a place, and returns the failure that is fixed there under one of ids.
func (r *Run) nextTry(ctx context.Context, at place, ids []pg.ID) (place, *failure) {
	p, from := &r.replay, r.branchOf(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	at.try = p.tries[at]
	for _, id := range ids {
		if record, fixed := p.fixed[place{id, at.within, at.try}]; fixed {
			r.noteReplayed(id) // For the sake of the calls inside it.
			p.extendTrail(from, r.owed.actsInside(id)...)
			p.countTry(at)
			f := replayOf(record)
			p.meet(f, from)
			return at, f
		}
	}
	return at, nil
}

// noteFailure returns the error for the handler of a try that did nothing.
func (r *Run) noteFailure(ctx context.Context, at place, name string, err error) error {
	if !r.isTask() {
		return err
	}
	p, f, from := &r.replay, r.freshFailure(ctx, at, name, err), r.branchOf(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unstored[f] = true
	p.countTry(at)
	p.meet(f, from)
	return f
}

func (r *Run) freshFailure(ctx context.Context, at place, name string, err error) *failure {
	p, f := &r.replay, newFailure(at, name, err)
	if ctx.Err() != nil && r.goesOn() {
		f.traits.EndedAfter = max(time.Since(r.began), 1)
	}
	f.onChange = func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.unstored[f] = true
	}
	return f
}

func (r *Run) hasMetFailure() bool {
	r.replay.mu.Lock()
	defer r.replay.mu.Unlock()
	return len(r.replay.met) > 0
}

func (p *replay) countTry(at place) { p.tries[place{step: at.step, within: at.within}]++ }

func (p *replay) meet(f *failure, from *branch) {
	p.follow(f.record.ID)
	f.trailAt, f.branch = len(p.trail), from
	p.met, p.latest = append(p.met, f), f
}

func (p *replay) follow(follower pg.ID) {
	if f := p.latest; f != nil && !slices.Contains(f.record.Followers, follower) {
		f.record.Followers, p.unstored[f] = append(f.record.Followers, follower), true
	}
}

// goOn comes before a step is taken or replayed. It stores the failures that the step follows.
func (r *Run) goOn(ctx context.Context, step pg.ID) error {
	r.awaitCancelled(ctx)
	p, from, isLive := &r.replay, r.branchOf(ctx), ctx.Err() == nil
	p.writing.Lock()
	defer p.writing.Unlock()
	p.mu.Lock()
	if isLive {
		p.meetCancelled(from)
	}
	p.follow(step)
	var failures []*failure
	for f := range p.unstored {
		failures = append(failures, f)
	}
	records := pg.ColumnOf(failures, (*failure).toStore)
	clear(p.unstored)
	p.mu.Unlock()

	err := r.storeFailures(ctx, records)
	if err == nil {
		return nil
	}
	p.mu.Lock()
	for _, f := range failures {
		p.unstored[f] = true
	}
	p.mu.Unlock()
	return r.Interrupt(semel.Definite(fmt.Errorf("semel: record a failure of key %q: %w", r.Caller.Identity.Key, err)))
}

// noteStanding follows a step whose record will stand. An act is one that changes something.
func (r *Run) noteStanding(ctx context.Context, step pg.ID, isAct bool) {
	p, from := &r.replay, r.branchOf(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.latest != nil && slices.Contains(p.latest.record.Followers, step) {
		p.latest = nil
	}
	p.extendTrail(from, r.owed.actsInside(step)...) // A replay does not come to them.
	if isAct {
		p.extendTrail(from, step)
	}
}

func (p *replay) extendTrail(from *branch, acts ...pg.ID) {
	if len(p.met) == 0 {
		return
	}
	for _, id := range acts {
		p.trail = append(p.trail, trailMark{id, from})
	}
}

// Conclude is told the error of a handler that nothing else has stopped. It has the failures
// in that error tried again, and returns the error of the run.
func (r *Run) Conclude(ctx context.Context, err error) error {
	if rerun := r.replayLater(ctx, err); rerun != nil {
		return rerun
	}
	class, _ := semel.Classify(err)
	var again []failureRecord
	p := &r.replay
	p.mu.Lock()
	returned := p.returnedIn(err)
	for _, f := range returned {
		if f.replayed && r.hasActedOn(f) {
			p.mu.Unlock()
			if class == semel.ClassPermanent || class == semel.ClassAbandon {
				return err
			}
			return &Stop{State: schema.Held, Reason: schema.ReasonUnreachedCall, Spend: true, Err: fmt.Errorf(
				"an earlier run went on after %s had failed, and what it did next stands, but this run returns that failure; "+
					"to try the step again all the same, redrive the task with --from: %w", f.record.Name, err)}
		}
		again = append(again, p.asReturned(f)...)
	}
	again = append(again, p.cancelledFor(err, returned)...)
	p.mu.Unlock()
	r.storeReturned(ctx, again)
	return err
}

// ConcludeRequest is Conclude for a request that has failed. Its handler returns no error, so its
// last failure is taken for the cause, unless an act has followed that.
func (r *Run) ConcludeRequest(ctx context.Context) {
	var again []failureRecord
	p := &r.replay
	p.mu.Lock()
	if n := len(p.met); n > 0 && !r.hasActedOn(p.met[n-1]) {
		again = p.asReturned(p.met[n-1])
	}
	p.mu.Unlock()
	r.storeReturned(ctx, again)
}

func (r *Run) storeReturned(ctx context.Context, records []failureRecord) {
	if err := r.storeFailures(ctx, records); err != nil && !errors.Is(err, ErrLeaseLost) {
		r.Logger.Warn("semel: a failure could not be marked for another try, so the next run replays it", "key", r.Caller.Identity.Key, "error", err)
	}
}

// returnedIn finds the failures in an error. Of those that have left only their text in
// it, it finds the last with that text.
func (p *replay) returnedIn(err error) (returned []*failure) {
	wrapped, found := map[*failure]bool{}, map[string]bool{}
	walk(err, func(err error) {
		if f, ok := err.(*failure); ok { //nolint:errorlint // walk unwraps.
			wrapped[f], found[f.Error()] = true, true
		}
	})
	text := redact.Text(err.Error())
	for _, f := range slices.Backward(p.met) {
		if wrapped[f] || !found[f.Error()] && strings.Contains(text, f.Error()) {
			found[f.Error()], returned = true, append(returned, f)
		}
	}
	return returned
}

// hasActedOn reports whether an act stands that may have been the handler's answer to a
// failure. One in a sibling branch would have been made anyway.
func (r *Run) hasActedOn(f *failure) bool {
	return r.owed.first() != "" || slices.ContainsFunc(r.replay.trail[f.trailAt:], func(m trailMark) bool { return !m.branch.isBeside(f.branch) })
}

// asReturned is the record that has a failure tried again, or none if nothing has followed it.
func (p *replay) asReturned(f *failure) []failureRecord {
	record := f.toStore()
	if len(record.Followers) == 0 && f.trailAt == len(p.trail) {
		return nil
	}
	record.State, record.Followers = failureReturned, slices.Clone(record.Followers)
	for _, mark := range p.trail[f.trailAt:] {
		record.Followers = append(record.Followers, mark.act)
	}
	return []failureRecord{record}
}
