package task

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
)

// group is the tasks of one call of drive that have no result yet, in their order.
type group struct {
	rest []*task
	// several is set if it began with more than one task.
	several bool
	parts   splitter
	held    heldUp
}

// newGroup lets the copies of one message share the claim of the first, since one statement
// cannot claim a key twice. A task with that key and other content goes to the end.
func newGroup(tasks []*task) *group {
	g := &group{rest: tasks, several: len(tasks) > 1, parts: splitter{size: len(tasks)}}
	if !g.several {
		return g
	}
	g.rest, g.held = nil, heldUp{}
	var others []*task
	byID := make(map[pg.ID]*task, len(tasks))
	for _, t := range tasks {
		switch first := byID[t.id]; {
		case first == nil:
			byID[t.id] = t
			g.rest = append(g.rest, t)
		case bytes.Equal(first.Fingerprint, t.Fingerprint):
			first.copies = append(first.copies, t)
		default:
			others = append(others, t)
		}
	}
	g.addLate(others)
	return g
}

func (g *group) addLate(tasks []*task) {
	for _, t := range tasks {
		t.late, g.rest = true, append(g.rest, t)
	}
}

// nextPart is the first tasks, as many as may take their next step together.
func (g *group) nextPart() []*task {
	first := g.rest[0]
	if g.several && first.handler.pipelined != nil {
		return g.nextPipelined()
	}
	if !g.several || first.step != runShort || first.lease != nil {
		return g.rest[:1]
	}
	part := g.rest[:min(len(g.rest), g.parts.size, first.handler.fitting())]
	if apart := slices.IndexFunc(part, func(t *task) bool { return t.late || t.step != runShort }); apart >= 0 {
		return part[:max(apart, 1)]
	}
	return part
}

// split makes the next part smaller than one that has failed.
func (g *group) split(part []*task, f *failure) {
	if errors.Is(f.err, errGroupTooLarge) {
		part[0].handler.weigh(pg.MaxSharedCommit, min(max(f.culprit, 1), len(part)-1))
		return
	}
	g.parts.failed(len(part), f.culprit)
}

// finish reports the results of a part, and those of the tasks that it holds up.
func (g *group) finish(part []*task, resultOf func(*task) Result) {
	g.rest = g.rest[len(part):]
	size := 0
	for _, t := range part {
		g.report(t, resultOf(t))
		if t.run != nil {
			size += t.run.size
		}
	}
	if !g.several {
		return
	}
	outcome := part[0].result.Outcome
	if outcome.Stored() {
		part[0].handler.weigh(size, len(part))
	}
	if len(part) > 1 {
		g.parts.passed(len(part))
	} else {
		g.parts.ranAlone(outcome == Done || outcome == Duplicate)
	}
	for _, t := range part { // Or the group would keep every result and message until its last task has ended.
		t.claimed, t.piped = claimed{}, piped{}
	}
	g.rest = g.held.turnAway(g.rest, g.report)
}

// report gives a task its result, and its copies theirs.
func (g *group) report(t *task, r Result) {
	g.held.note(t, r.Outcome.Ended())
	t.report(r)
	if r.Outcome == Conflict { // Each conflicting message is stored.
		g.addLate(t.copies)
		return
	}
	shared := Result{Outcome: r.Outcome, Ending: r.Ending, Value: r.Value, State: r.State, Reason: r.Reason, Err: r.Err}
	if r.Outcome == Done {
		shared.Outcome = Duplicate
	}
	for _, other := range t.copies {
		other.report(shared)
	}
}

// firstGroup is the size of a group while nothing is known of its bytes.
const firstGroup = 8

// fitting is how many of the handler's tasks are likely to fit in one commit.
func (h *Handler) fitting() int {
	each := int(h.bytesPerTask.Load())
	if each == 0 {
		return firstGroup
	}
	return max(1, pg.MaxSharedCommit/each)
}

func (h *Handler) weigh(bytes, tasks int) { h.bytesPerTask.Store(int64(bytes/tasks + 1)) }

// wholeResult is a task's result, with a duplicate's value that was too large for a shared claim, if
// anybody waits for it. The task does not keep that value, so a part holds one at a time.
func (e *Engine) wholeResult(ctx context.Context, t *task) Result {
	r := t.result
	if r.Outcome != Duplicate || !t.key.LeftOut {
		return r
	}
	if len(t.copies) == 0 && telemetry.Header(t.Message.Header, message.HeaderReplyTo) == "" {
		return r
	}
	ctx, cancel := e.Borrow(ctx)
	defer cancel()
	var err error
	if r.Value, err = readResult(ctx, e.DB, t.id); err != nil {
		return Result{Outcome: Unavailable, Err: err}
	}
	return r
}

// splitter sizes the parts of a group. After a failure it starts small and
// doubles, so the work that is rolled back stays in proportion to the work that
// commits, however many tasks fail.
type splitter struct {
	// size is that of the next part.
	size int
	// suspects is how many of the next tasks are known to have a bad one among them.
	suspects int
	// run is how many tasks have passed since the last bad one.
	run int
}

func (s *splitter) passed(n int) {
	s.run += n
	s.suspects = max(s.suspects-n, 0)
	if s.suspects > 0 {
		s.size = max(s.suspects/2, 1)
	} else {
		s.size = max(2*s.run, s.size)
	}
}

// failed is for a part of n tasks. culprit is the place of the one to blame, or -1.
func (s *splitter) failed(n, culprit int) {
	if culprit < 0 {
		s.suspects, s.size = n, n/2
	} else {
		s.suspects, s.size = culprit+1, max(culprit, 1)
	}
}

func (s *splitter) ranAlone(passed bool) {
	if passed {
		s.passed(1)
	} else {
		*s = splitter{size: max(s.run, 1)}
	}
}

var errMustPart = errors.New("one task of the group has cancelled another")

type transactionKey struct{}

// Commits reports whether the handler or hook in ctx is about to commit a key, which
// it therefore cannot cancel. If that is another task's, their group is run again in parts.
func Commits(ctx context.Context, scope, key string) bool {
	is := func(run *Run) bool { return run != nil && run.Identity.Scope == scope && run.Identity.Key == key }
	tr, _ := ctx.Value(transactionKey{}).(*transaction)
	if own := is(RunFrom(ctx)); own || tr == nil || !slices.ContainsFunc(tr.runs, is) {
		return own
	}
	tr.mustPart.Store(len(tr.tasks) > 1)
	return true
}
