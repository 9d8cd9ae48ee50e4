package task

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
)

// liveTogether runs short tasks in as few transactions as it can. One that fails
// is rolled back and run again in parts, until the task to blame is alone. Only
// then is anything decided, so its neighbours spend no attempt.
func (e *Engine) liveTogether(ctx context.Context, h *Handler, tasks []*task) {
	rest, latecomers := shareClaims(tasks)
	held := heldUp{}
	report := func(t *task, r Result) {
		held.note(t, r.Outcome.Ended())
		t.report(r)
		for _, twin := range t.twins {
			switch r.Outcome {
			case Conflict: // Each conflicting message is stored.
				latecomers = append(latecomers, twin)
			case Done:
				twin.report(Result{Outcome: Duplicate, Ending: r.Ending, Value: r.Value})
			default:
				twin.report(Result{Outcome: r.Outcome, Ending: r.Ending, Value: r.Value, State: r.State, Reason: r.Reason, Err: r.Err})
			}
		}
	}
	parts := splitter{size: len(rest)}
	var tries repeats
	for len(rest) > 0 {
		part := rest[:min(len(rest), parts.size, h.fitting())]
		if len(part) == 1 {
			result := e.live(ctx, part[0])
			h.weigh(len(result.Value), 1)
			report(part[0], result)
			parts.ranAlone(result.Outcome == Done || result.Outcome == Duplicate)
			rest = held.turnAway(rest[1:], report)
			continue
		}
		seats, f := e.transact(ctx, part, (*session).runShort)
		switch {
		case f == nil:
			h.weigh(committedBytes(seats), len(seats))
			for _, seat := range seats {
				report(seat.task, e.withValue(ctx, seat))
			}
			parts.passed(len(part))
			rest, tries = held.turnAway(rest[len(part):], report), repeats{}
		case errors.Is(f.err, errGroupTooLarge):
			h.weigh(pg.MaxSharedCommit, min(max(f.culprit, 1), len(part)-1))
		case tries.within(ctx, h.groupRepeats(f)):
		case ctx.Err() != nil || f.stage == claiming && f.outage():
			for _, t := range rest {
				report(t, f.result())
			}
			rest = nil
		default:
			parts.failed(len(part), f.culprit)
			tries = repeats{}
		}
	}
	for _, t := range held.turnAway(latecomers, func(t *task, r Result) { t.report(r) }) {
		t.report(e.live(ctx, t))
	}
}

// shareClaims makes copies of one message the twins of the first, since one
// statement cannot claim a key twice. A latecomer has that key and other content.
func shareClaims(tasks []*task) (firsts, latecomers []*task) {
	byID := make(map[pg.ID]*task, len(tasks))
	for _, t := range tasks {
		switch first := byID[t.id]; {
		case first == nil:
			byID[t.id] = t
			firsts = append(firsts, t)
		case bytes.Equal(first.Fingerprint, t.Fingerprint):
			first.twins = append(first.twins, t)
		default:
			latecomers = append(latecomers, t)
		}
	}
	return firsts, latecomers
}

// groupRepeats is how often a group is tried again whole after this failure.
func (h *Handler) groupRepeats(f *failure) int {
	if f.contended() && f.stage != claiming {
		h.contended.Store(time.Now().UnixNano())
	}
	switch {
	case f.keyBusy():
		return 0
	case f.contended() || f.outage():
		return 2
	}
	return 0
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

func committedBytes(seats []*seat) (bytes int) {
	for _, seat := range seats {
		if seat.run != nil {
			bytes += seat.run.size
		}
	}
	return bytes
}

// withValue is a seat's result. A duplicate's value that was too large for the
// group's claim is read now, if anybody waits for it.
func (e *Engine) withValue(ctx context.Context, seat *seat) Result {
	r := seat.result
	wanted := len(seat.twins) > 0 || telemetry.Header(seat.Message.Header, message.HeaderReplyTo) != ""
	if r.Outcome != Duplicate || !seat.key.LeftOut || !wanted {
		return r
	}
	ctx, cancel := e.Borrow(ctx)
	defer cancel()
	r.Value, r.Err = readResult(ctx, e.DB, seat.id)
	if r.Err != nil {
		return Result{Outcome: Unavailable, Err: r.Err}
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

type sessionKey struct{}

// Commits reports whether the handler or hook in ctx is about to commit a key, which
// it therefore cannot cancel. If that is another task's, their group is run again in parts.
func Commits(ctx context.Context, scope, key string) bool {
	is := func(run *Run) bool { return run != nil && run.Identity.Scope == scope && run.Identity.Key == key }
	s, _ := ctx.Value(sessionKey{}).(*session)
	if own := is(RunFrom(ctx)); own || s == nil || !slices.ContainsFunc(s.seats, func(seat *seat) bool { return is(seat.run) }) {
		return own
	}
	s.mustPart.Store(len(s.seats) > 1)
	return true
}
