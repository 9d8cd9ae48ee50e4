package queue

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

const (
	// leastTracks is how many tracks are taken side by side before any is read deeper.
	leastTracks = 32
	// mostDepth bounds the depth at which many tracks are read. A few may go to a whole batch.
	mostDepth = 32
	// mostTaken bounds the heads of one exchange, and mostReserved the lanes that it keeps from fresh tasks.
	mostTaken    = 4096
	mostReserved = 256
	// vacancyRest is how soon a vacancy that had to stay is looked at again.
	vacancyRest = 20 * time.Millisecond
)

// dispatcher feeds the lanes from the queue. One transaction gives back all the
// rows that have run since the last, and takes more.
type dispatcher struct {
	s *Scheduler
	// news is signalled when there may be something to give back or to take.
	news   chan struct{}
	health pace.Health

	// largest is the size of the largest batch of any handler.
	largest int
	// depth is how many tasks a head has lately brought, and reserve how many lanes to ask for.
	depth, reserve int
	// lastExchange is by the clock of Postgres.
	lastExchange time.Time

	mu    sync.Mutex
	turns turns
	// found is the turns that the next exchange adds. One that is under way could forget them.
	found    []dueTurn
	returned []*outcome
	// held has the heads that are leased, and when each lease was last extended.
	held map[*head]time.Time
	// hasSearched and vacancies are set if there has been a search since the last exchange, and if it found some.
	hasSearched, vacancies bool
	vacanciesFrom          time.Time
}

func (d *dispatcher) open(s *Scheduler) {
	d.s, d.news, d.held = s, make(chan struct{}, 1), map[*head]time.Time{}
	d.health.Name, d.health.Logger = "taking from the queue", s.Engine.Logger
	d.largest, d.depth, d.reserve = 1, 1, 1
	for _, r := range s.Routes {
		d.largest = max(d.largest, r.Size)
	}
}

// tell hands in something for the next exchange. Any goroutine may call it.
func (d *dispatcher) tell(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	signal(d.news)
}

func (d *dispatcher) giveBack(r *outcome) { d.tell(func() { d.returned = append(d.returned, r) }) }

func (d *dispatcher) madeDue(turns []dueTurn) { d.tell(func() { d.found = append(d.found, turns...) }) }

func (d *dispatcher) searched(news dueNews) {
	d.tell(func() {
		d.found = append(d.found, news.Turns...)
		d.hasSearched, d.vacancies, d.vacanciesFrom = true, d.vacancies || news.HasVacancies, news.VacanciesFrom
	})
}

// leased lists the rows whose leases this copy holds.
func (d *dispatcher) leased() []pg.ID {
	ids := d.s.Engine.Leased()
	d.mu.Lock()
	defer d.mu.Unlock()
	for h := range d.held {
		ids = append(ids, h.lease.ID)
	}
	return ids
}

// oldestDue is a time before which no task that this copy knows of fell due. It is zero if there is none.
func (d *dispatcher) oldestDue() time.Time {
	d.mu.Lock()
	defer d.mu.Unlock()
	oldest := d.turns.oldest()
	for _, f := range d.found {
		if oldest.IsZero() || f.Since.Before(oldest) {
			oldest = f.Since
		}
	}
	return oldest
}

// run takes rows until intake ends, and gives them back until support does.
func (d *dispatcher) run(intake, support context.Context) {
	pause := pace.NewBackoff(20*time.Millisecond, min(d.s.Engine.Lease/4, 500*time.Millisecond))
	for support.Err() == nil {
		var emptied chan struct{}
		if d.turns.any() {
			emptied = d.s.lanes.emptied
		}
		select {
		case <-d.news:
		case <-emptied:
		case <-support.Done():
		}
		if d.health.Set(d.exchange(support, intake.Err() == nil)) == nil {
			pause.Reset()
			continue
		}
		pause.Wait(support)
		signal(d.news)
	}
	if d.s.Postgres.Err() == nil {
		_ = d.exchange(support, false) // Leases that are not given back lapse.
	}
}

// renew extends the leases of the heads that wait for a lane, or run without one of the engine's.
func (d *dispatcher) renew(ctx context.Context) {
	q := d.s.store
	pace.Every(ctx, q.briefLease()/6, func() {
		byLength := map[time.Duration][]schema.Lease{}
		byEngine := map[pg.ID]bool{}
		for _, id := range d.s.Engine.Leased() {
			byEngine[id] = true
		}
		d.mu.Lock()
		for h, extended := range d.held {
			length := q.lease
			if h.isQueued && q.caps[h.turn.Route] == 0 {
				length = q.briefLease()
			}
			if !byEngine[h.lease.ID] && time.Since(extended) > length/6 {
				byLength[length], d.held[h] = append(byLength[length], h.lease), time.Now()
			}
		}
		d.mu.Unlock()
		for length, leases := range byLength {
			bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(length/2, time.Second))
			_, _ = task.RenewLeases(bounded, q.db, leases, length) // If one is lost, its task's claim finds out.
			cancel()
		}
	})
}

func (d *dispatcher) exchange(ctx context.Context, taking bool) error {
	s := d.s
	standsBy := s.order.standsBy()
	x := d.plan(standsBy)
	room, depth := 0, 1
	switch taking = taking && !standsBy && s.Postgres.Err() == nil && d.turns.any(); {
	case !s.queues():
		room = s.lanes.reserve(taking, d.reserve)
	case taking:
		room = s.lanes.roomForQueue(d.largest)
		depth = max(min(d.depth, room/leastTracks), 1)
	}
	if room == 0 && len(x.Returned) == 0 && !x.Vacancies {
		return nil
	}
	d.mu.Lock()
	x.Shares = d.turns.deal(min(room/depth, mostTaken), s.store.caps)
	d.mu.Unlock()
	x.Own = d.leased()
	ctx, cancel := s.Engine.Detached(ctx)
	defer cancel()
	err := s.store.Exchange(ctx, x)
	var first []*Delivery
	if err == nil {
		d.settle(x)
		first, err = d.load(ctx, x.Taken, max(2*depth, room/max(len(x.Taken), 1)))
	}
	d.start(first, room)
	return err
}

// plan gathers what has been handed in.
func (d *dispatcher) plan(standsBy bool) *exchange {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.turns.add(d.found...)
	for _, r := range d.returned {
		// The next of a track is likely to have the same turn, and can then be taken as it is promoted.
		if !r.Head.Track.IsZero() {
			d.turns.add(dueTurn{r.Head.turn, d.lastExchange})
		}
	}
	if d.hasSearched || len(d.returned) > 0 {
		d.turns.endRest()
	}
	d.found, d.hasSearched = nil, false
	return &exchange{Returned: slices.Clone(d.returned), Vacancies: d.vacancies && !standsBy, VacanciesFrom: d.vacanciesFrom}
}

// settle takes the answer of an exchange.
func (d *dispatcher) settle(x *exchange) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastExchange, d.vacancies = x.Now, d.vacancies && !x.Vacancies
	d.returned = slices.Delete(d.returned, 0, len(x.Returned))
	for _, r := range x.Returned {
		delete(d.held, r.Head)
		if r.Release {
			d.s.due.alarm.Ring(r.Rest)
		}
	}
	for _, h := range x.Taken {
		d.held[h] = time.Now()
	}
	d.turns.add(x.Promoted...)
	d.turns.settle(x.Shares)
	if x.VacanciesLeft {
		d.s.due.alarm.Ring(vacancyRest)
	}
	if len(x.Shares)+len(x.Promoted) > 0 {
		signal(d.news)
	}
}

// load reads the tasks of heads, up to depth of each track, and returns the first of each that may start.
func (d *dispatcher) load(ctx context.Context, heads []*head, depth int) (first []*Delivery, err error) {
	if len(heads) == 0 {
		return nil, nil
	}
	s := d.s
	for _, h := range heads {
		if r := s.routeNamed(h.turn.Route); s.queues() && h.isQueued && !h.Track.IsZero() && r.PerScope == 0 {
			h.Depth = min(depth, r.Size)
		}
	}
	err = s.store.Read(ctx, heads)
	var misfiled []*incomingTask
	var unstarted []*stretch
	tasks := 0
	for _, h := range heads {
		st := &stretch{s: s, outcome: outcome{Head: h}}
		if err != nil || !h.WasRead {
			unstarted = append(unstarted, st)
			continue
		}
		st.load()
		if t := s.misfiled(h, st.tasks[0]); t != nil {
			misfiled, unstarted = append(misfiled, t), append(unstarted, st)
			continue
		}
		first, tasks = append(first, st.tasks[0]), tasks+len(st.tasks)
	}
	d.depth = min(max((tasks+len(heads)/2)/len(heads), 1), mostDepth)
	if len(misfiled) > 0 {
		err = s.store.File(ctx, misfiled)
		s.placer.alarm.Ring(0)
	}
	for _, st := range unstarted {
		st.giveBack()
	}
	return first, err
}

// start hands tasks to the lanes, in which room was found for them.
func (d *dispatcher) start(first []*Delivery, room int) {
	l := &d.s.lanes
	var added bool
	if d.s.queues() {
		added = l.add(first...)
	} else {
		added = l.startReserved(first, room, d.turns.any())
	}
	if room > 0 {
		d.reserve = min(max(4*len(first), 1), mostReserved)
	}
	if !added {
		for _, unstarted := range first {
			unstarted.stretch.giveBack()
		}
	}
}
