package queue

import (
	"context"
	"slices"
	"time"

	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// busyRest is how long a track is left alone while its first key is claimed elsewhere.
const busyRest = 250 * time.Millisecond

// stretch is the first tasks of a track, which go through one lane together. When
// all have their results, the track is given back.
type stretch struct {
	trackResult
	q *queueing
	// tasks matches the first of Track.Entries, and so does results.
	tasks    []*Delivery
	results  []task.Outcome
	reported int
}

// load makes deliveries of the entries that can run together. resumed is the first
// entry's row in task_pending, if it has been leased.
func (s *stretch) load(resumed *task.Pending, wasRead bool) {
	t := s.Track
	switch {
	case !wasRead || !startsAsTaken(t):
		return
	case resumed != nil:
		s.resume(resumed)
		return
	case t.Entries[0].Due:
		s.Rest = busyRest
		return
	}
	for _, entry := range t.Entries {
		if entry.Parked {
			break
		}
		d := s.delivery(entry, &task.Arrival{Message: entry.Message, Deliveries: t.Lapses + 1})
		if entry.Unreadable != nil {
			d.Refuse(entry.Unreadable)
		}
		s.q.prepare(d)
		if len(s.tasks) > 0 && !d.canFollow(s.tasks[0]) {
			break
		}
		s.tasks = append(s.tasks, d)
	}
	s.results = make([]task.Outcome, len(s.tasks))
}

func (s *stretch) resume(row *task.Pending) {
	d := s.delivery(s.Track.Entries[0], task.FromRow(row))
	s.q.prepare(d)
	if d.Route == &s.q.unrouted { // The copy that asked for the turn has a handler for it.
		s.release(row)
		return
	}
	s.tasks, s.results = []*Delivery{d}, make([]task.Outcome, 1)
}

func (s *stretch) delivery(e *entry, a *task.Arrival) *Delivery {
	a.Queued = &task.Queued{Track: s.Track.ID, UnrunAt: e.UnrunAt}
	return &Delivery{Arrival: *a, stretch: s}
}

// release makes a task that was resumed and not run due again.
func (s *stretch) release(row *task.Pending) {
	e := s.q.Engine
	ctx, cancel := e.Detached(context.Background())
	defer cancel()
	_ = task.Release(ctx, e.DB, schema.Lease{ID: row.ID, Token: row.Token}, row.Crashes, 0) // Or else its lease lapses.
}

// giveBack returns the track with none of its tasks started.
func (s *stretch) giveBack() {
	if row := s.tasks[0].Row(); row != nil {
		s.release(row)
	}
	s.q.dispatcher.giveBack(&s.trackResult)
}

// report takes the result of one of the tasks.
func (s *stretch) report(d *Delivery, outcome task.Outcome) {
	s.results[slices.Index(s.tasks, d)] = outcome
	s.reported++
	if s.reported < len(s.tasks) {
		return
	}
	heldUp := false
	for i, outcome := range s.results {
		entry := s.Track.Entries[i]
		switch {
		case entry.Parked: // It has ended if its row is gone, which giveBack sees in Postgres.
		case outcome.Ended() || outcome == task.Parked && !s.keepsPlace():
			s.Ended = append(s.Ended, entry)
		case outcome == task.Unavailable:
			s.InDoubt, heldUp = true, true
		case heldUp:
		case outcome == task.Parked:
			s.Parked, s.ParkedAs, heldUp = entry, schema.AsideID(s.q.Engine.Name, &entry.Message), true
		default:
			s.Rest, heldUp = busyRest, true
		}
	}
	s.q.dispatcher.giveBack(&s.trackResult)
}

// keepsPlace reports whether a parked task will need its place: it has an ordering
// key, or its scope has a cap.
func (s *stretch) keepsPlace() bool {
	unordered := s.Track.ID == trackID(s.q.Engine.Name, s.tasks[0].Identity, "")
	return !unordered || s.q.caps[s.Track.Route] > 0
}
