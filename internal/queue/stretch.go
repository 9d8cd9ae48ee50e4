package queue

import (
	"slices"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// busyRest is how long a row is first left alone while its key is claimed elsewhere.
const busyRest = 250 * time.Millisecond

// stretch is a head and those of its followers that go through one lane with it. When
// all have their results, the head is given back.
type stretch struct {
	outcome
	s        *Scheduler
	tasks    []*Delivery
	reported int
}

// load makes deliveries of the head, and of the followers that can run with it.
func (st *stretch) load() {
	h := st.Head
	first := st.queued(h.ID, h.Crashes, h.UnrunAt, h.Message, h.Unreadable)
	if h.State != schema.Queued {
		queued := first.Queued
		first.Arrival = *task.FromRow(&h.Pending)
		if h.Aside {
			first.Queued = queued
		}
	}
	st.s.prepare(first)
	st.tasks = []*Delivery{first}
	for _, f := range h.Followers {
		d := st.queued(f.ID, f.Crashes, f.UnrunAt, f.Message, f.Unreadable)
		st.s.prepare(d)
		if !d.canFollow(first) {
			break
		}
		st.tasks = append(st.tasks, d)
	}
}

func (st *stretch) queued(row pg.ID, crashes int, unrunAt time.Time, m schema.Message, unreadable error) *Delivery {
	d := &Delivery{stretch: st, Arrival: task.Arrival{
		Message: m, Deliveries: crashes + 1, Queued: &task.Queued{Row: row, Track: st.Head.ID, UnrunAt: unrunAt},
	}}
	if unreadable != nil {
		d.Refuse(unreadable)
	}
	return d
}

// giveBack returns the head with none of the tasks started.
func (st *stretch) giveBack() {
	st.Release = true
	st.s.dispatcher.giveBack(&st.outcome)
}

// report takes the result of one of the tasks. A row that holds its key is the engine's
// to end or park, and otherwise its lease lapses.
func (st *stretch) report(d *Delivery, result task.Outcome) {
	switch h := st.Head; {
	case d.Queued == nil:
	case result.Stored():
		st.Stored = append(st.Stored, d.Queued.Row)
	case slices.Index(st.tasks, d) == 0:
		h.Stalls++
		st.Release, st.Rest = true, pace.Nth(min(busyRest, st.s.store.briefLease()), st.s.store.briefLease(), h.Stalls)
	}
	st.reported++
	if st.reported == len(st.tasks) {
		st.s.dispatcher.giveBack(&st.outcome)
	}
}
