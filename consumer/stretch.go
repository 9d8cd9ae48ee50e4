package consumer

import (
	"context"
	"slices"
	"time"

	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// busyRest is how long a track is left alone while its first key is claimed elsewhere.
const busyRest = 250 * time.Millisecond

// stretch is the first tasks of a track, which go through one lane together. When
// all have their results, the track is given back.
type stretch struct {
	queue.Return
	q *queueing
	// tasks matches the first of Track.Entries, and so does results.
	tasks    []*delivery
	results  []task.Outcome
	reported int
}

// load makes deliveries of the entries that can run together, and returns their
// route. resumed is the first entry's row in pending, if it has been leased.
func (s *stretch) load(resumed *task.Pending, wasRead bool) (r *route) {
	t := s.Track
	switch {
	case !wasRead || !startsAsTaken(t):
		return nil
	case resumed != nil:
		return s.resume(resumed)
	case t.Entries[0].Due:
		s.Rest = busyRest
		return nil
	}
	for _, entry := range t.Entries {
		if entry.Parked {
			break
		}
		d := s.delivery(entry, &task.Arrival{Message: entry.Message, Deliveries: t.Lapses + 1})
		if entry.Unreadable != nil {
			d.Refuse(entry.Unreadable)
		}
		own := s.q.w.prepare(&d.Arrival)
		if r != nil && (own != r || r.size == 1 || d.Alone() || s.tasks[0].Alone()) {
			break
		}
		r, s.tasks = own, append(s.tasks, d)
	}
	s.results = make([]task.Outcome, len(s.tasks))
	return r
}

func (s *stretch) resume(row *task.Pending) *route {
	d := s.delivery(s.Track.Entries[0], task.FromRow(row))
	r := s.q.w.prepare(&d.Arrival)
	if r == &s.q.w.unrouted { // The copy that asked for the turn has a handler for it.
		s.release(row)
		return nil
	}
	s.tasks, s.results = []*delivery{d}, make([]task.Outcome, 1)
	return r
}

func (s *stretch) delivery(entry *queue.Entry, a *task.Arrival) *delivery {
	a.Queued = &task.Queued{Track: s.Track.ID, UnrunAt: entry.UnrunAt}
	return &delivery{Arrival: *a, stretch: s}
}

// release makes a task that was resumed and not run due again.
func (s *stretch) release(row *task.Pending) {
	e := s.q.w.engine
	ctx, cancel := e.Detached(context.Background())
	defer cancel()
	_ = task.Release(ctx, e.DB, schema.Lease{ID: row.ID, Token: row.Token}, row.Crashes, 0) // Or else its lease lapses.
}

// giveBack returns the track with none of its tasks started.
func (s *stretch) giveBack() {
	if row := s.tasks[0].Row(); row != nil {
		s.release(row)
	}
	s.q.dispatcher.giveBack(&s.Return)
}

// report takes the result of one of the tasks.
func (s *stretch) report(d *delivery, outcome task.Outcome) {
	s.results[slices.Index(s.tasks, d)] = outcome
	s.reported++
	if s.reported < len(s.tasks) {
		return
	}
	heldUp := false
	for i, outcome := range s.results {
		entry := s.Track.Entries[i]
		switch {
		case entry.Parked: // It has ended if its row is gone, which the store sees for itself.
		case outcome.Ended() || outcome == task.Parked && !s.keepsPlace():
			s.Ended = append(s.Ended, entry)
		case outcome == task.Unavailable:
			s.InDoubt, heldUp = true, true
		case heldUp:
		case outcome == task.Parked:
			s.Parked, s.ParkedAs, heldUp = entry, schema.AsideID(s.q.w.cfg.Name, &entry.Message), true
		default:
			s.Rest, heldUp = busyRest, true
		}
	}
	s.q.dispatcher.giveBack(&s.Return)
}

// keepsPlace reports whether a parked task will need its place: it has an ordering
// key, or its scope has a cap.
func (s *stretch) keepsPlace() bool {
	unordered := s.Track.ID == queue.TrackID(s.q.w.cfg.Name, s.tasks[0].Identity, "")
	return !unordered || s.q.caps[s.Track.Route] > 0
}
