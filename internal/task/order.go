package task

import (
	"errors"
	"slices"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// The queue decides which task may run. The engine only keeps to the order within
// one call of Process: there, an arrival runs only if those before it in its track
// have ended or commit with it.

// Queued is what the queue knows of an arrival whose row is set aside.
type Queued struct {
	// Row becomes the task's own if it takes a lease or is parked, and so keeps its place.
	// Otherwise the queue removes it, as it would ack a message.
	Row pg.ID
	// Track is the same for the arrivals that must keep their order.
	Track pg.ID
	// UnrunAt takes the place of the message's own time against the watermark, so
	// that a long wait in the queue makes no task too old.
	UnrunAt time.Time
}

// SuspectCrashes is the number of crashes from which a run is counted only when it
// starts, and not when its row is leased, since it may first have to wait for others.
const SuspectCrashes = suspectCrashes

// FromRow is the arrival of a parked task whose row has just been leased.
func FromRow(row *Pending) *Arrival { return arrivalOf(row) }

// RefuseOrder marks a task whose ordering key cannot be had. It is dead, and has no place.
func (a *Arrival) RefuseOrder(err error) {
	a.refusal = &Decision{Next: Dead, Reason: schema.ReasonNoOrderingKey, Err: err, aside: !a.holdsKey()}
}

// unrunAt is the time from which the key would be known, had the task run. It is
// zero for a request.
func (a *Arrival) unrunAt() time.Time {
	if a.Queued != nil {
		return a.Queued.UnrunAt
	}
	return a.Message.StoredAt
}

// queuedRow is the row that is to become the task's own, unless it has one.
func (t *task) queuedRow() pg.ID {
	if t.Queued == nil || t.lease != nil || !t.replaces.IsZero() {
		return pg.ID{}
	}
	return t.Queued.Row
}

// Ended reports whether the arrival needs nothing more, so that the next of its track may run.
func (o Outcome) Ended() bool { return o == Done || o == Duplicate || o == Conflict }

// heldUp is the tracks in which a task has not ended. It is nil for a task that is alone.
type heldUp map[pg.ID]bool

func (h heldUp) note(t *task, ended bool) {
	if h != nil && t.Queued != nil && !ended {
		h[t.Queued.Track] = true
	}
}

func (h heldUp) has(t *task) bool { return t.Queued != nil && h[t.Queued.Track] }

// turnAway reports as Busy the tasks that are held up, and returns the others.
func (h heldUp) turnAway(tasks []*task, report func(*task, Result)) []*task {
	if len(h) == 0 {
		return tasks
	}
	return slices.DeleteFunc(tasks, func(t *task) bool {
		if !h.has(t) {
			return false
		}
		report(t, Result{Outcome: Busy})
		return true
	})
}

var errOutOfOrder = errors.New("a task cannot run now, and later ones with its ordering key are in its group")

// checkOrder fails a group in which a task would overtake another. The one that
// cannot run is the culprit, so that it is tried alone before the rest.
func (tr *transaction) checkOrder() *failure {
	var culprits map[pg.ID]int
	for i, t := range tr.tasks {
		if t.Queued == nil {
			continue
		}
		if culprit, overtakes := culprits[t.Queued.Track]; overtakes {
			f := tr.fail(running, errOutOfOrder)
			f.culprit = culprit
			return f
		}
		if t.hasKey || t.result.Outcome.Ended() {
			continue
		}
		if culprits == nil {
			culprits = map[pg.ID]int{}
		}
		culprits[t.Queued.Track] = i
	}
	return nil
}
