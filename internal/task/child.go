package task

import (
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
)

// awaited reports whether a parent waits for the task.
func (a *Arrival) awaited() bool {
	return a.Identity.Parent != "" && !a.Request && telemetry.Header(a.Message.Header, message.HeaderAwaited) != ""
}

// mayBeAwaited also allows for a parent whose child's message has come while the task was
// parked, and was acked as its duplicate.
func (t *task) mayBeAwaited() bool { return t.awaited() || t.row != nil && t.Identity.Hop == "" }

// repeatsAChild reports whether a parent waits for a message that has found its key taken.
func (t *task) repeatsAChild() bool {
	repeats := t.decision == nil && (t.result.Outcome == Duplicate || t.result.Outcome == Parked)
	return (repeats || t.result.Outcome == Conflict) && t.awaited()
}

// clashesWithAChild reports whether a parent waits for a message whose key has ended with other content.
func (t *task) clashesWithAChild() bool { return t.key.Differs && t.key.Ending != "" && t.awaited() }

func (tr *transaction) hasRepeatedChildren() bool {
	return slices.ContainsFunc(tr.tasks, func(t *task) bool { return t.repeatsAChild() || t.clashesWithAChild() })
}

// answerRepeatedChildren answers the parents of children that will not run, since their
// keys were used before: by an earlier parent with the same key, for instance.
func (tr *transaction) answerRepeatedChildren(b *pg.Batch) {
	var repeats []journal.Repeat
	var clashes []journal.Answer
	for _, t := range tr.tasks {
		switch {
		case t.clashesWithAChild():
			clashes = append(clashes, journal.Answer{ID: journal.ChildID(t.Identity), State: journal.AnswerDead, Error: semel.ErrConflict.Error()})
		case t.repeatsAChild():
			repeats = append(repeats, journal.Repeat{Child: t.Identity, Task: t.id})
		}
	}
	if len(repeats) > 0 {
		journal.AnswerRepeats(b, repeats)
	}
	if len(clashes) > 0 {
		journal.SettleAnswers(b, clashes)
	}
}
