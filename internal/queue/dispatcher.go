package queue

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

const (
	// leastTracks is how many tracks are taken side by side before any is read deeper.
	leastTracks = 32
	// mostDepth bounds the depth at which many tracks are read. A few may go to a whole batch.
	mostDepth = 16
)

// dispatcher feeds the lanes from the queue. One transaction gives back all the
// tracks that have run since the last, and takes more.
type dispatcher struct {
	q *queueing
	// news is signalled when a track may have become ready.
	news chan struct{}

	// largest is the size of the largest batch of any handler.
	largest int
	// depth is how many entries a track has lately had to run.
	depth int
	turn  turn
	sweep sweepRound
	held  map[schema.Lease]bool
	// exhausted is set while the queue is thought to have nothing for this copy.
	exhausted bool

	mu       sync.Mutex
	returned []*trackResult
}

func (d *dispatcher) open(q *queueing) {
	d.q, d.news, d.held = q, make(chan struct{}, 1), map[schema.Lease]bool{}
	d.largest, d.depth = 1, 1
	for _, r := range q.Routes {
		d.largest = max(d.largest, r.Size)
	}
	d.sweep.MaxDepth = d.largest
}

// run takes tracks until intake ends, and looks after them until support does.
func (d *dispatcher) run(intake, support context.Context) {
	tick := min(d.q.Engine.Lease/4, 500*time.Millisecond)
	sweeps := time.NewTicker(tick)
	defer sweeps.Stop()
	pause := pace.NewBackoff(20*time.Millisecond, tick)
	for support.Err() == nil {
		var err error
		select {
		case <-sweeps.C:
			err = d.upkeep(support)
		case <-d.news:
			d.exhausted = false
		case <-d.q.lanes.emptied:
		case <-support.Done():
		}
		if err == nil {
			err = d.exchange(support, intake.Err() == nil)
		}
		if d.q.dispatching.Set(err) == nil {
			pause.Reset()
			continue
		}
		pause.Wait(support)
		signal(d.news)
	}
	if d.q.Postgres.Err() == nil {
		_ = d.exchange(support, false) // Tracks that are not given back lapse.
	}
}

func (d *dispatcher) upkeep(ctx context.Context) error {
	ctx, cancel := d.q.Engine.Detached(ctx)
	defer cancel()
	d.exhausted = false // Another copy may have placed tasks that it has no lanes for.
	d.sweep.Held = slices.Collect(maps.Keys(d.held))
	return d.q.store.Sweep(ctx, &d.sweep)
}

// giveBack hands in a track for the next exchange. Any goroutine may call it.
func (d *dispatcher) giveBack(r *trackResult) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.returned = append(d.returned, r)
	signal(d.news)
}

func (d *dispatcher) exchange(ctx context.Context, taking bool) error {
	q := d.q
	d.mu.Lock()
	returned := slices.Clone(d.returned)
	d.mu.Unlock()
	room := 0
	if taking && (!d.exhausted || len(returned) > 0) {
		room = q.lanes.roomForQueue(d.largest)
	}
	if room == 0 && len(returned) == 0 {
		return nil
	}
	depth := max(min(d.depth, room/leastTracks), 1)
	ctx, cancel := q.Engine.Detached(ctx)
	defer cancel()
	tracks, err := q.store.Exchange(ctx, returned, wantedTracks{Tracks: room / depth, After: d.turn, Caps: q.caps})
	if err != nil {
		return err
	}
	d.mu.Lock()
	d.returned = slices.Delete(d.returned, 0, len(returned))
	d.mu.Unlock()
	for _, r := range returned {
		delete(d.held, r.Track.Lease)
	}
	d.exhausted = room > 0 && len(tracks) == 0
	if len(tracks) == 0 {
		return nil
	}
	d.turn = tracks[len(tracks)-1].turn
	signal(d.news)
	return d.start(ctx, tracks, max(2*depth, room/len(tracks)))
}

// start reads the first tasks of tracks, and hands them to the lanes.
func (d *dispatcher) start(ctx context.Context, tracks []*track, depth int) error {
	q := d.q
	for _, t := range tracks {
		d.held[t.Lease] = true
		if r := q.routeNamed(t.Route); r.PerScope == 0 {
			t.Depth = min(depth, r.Size)
		}
	}
	resumed, err := d.read(ctx, tracks)
	var first []*Delivery
	entries := 0
	for _, t := range tracks {
		s := &stretch{q: q, trackResult: trackResult{Track: t}}
		s.load(resumed[t], err == nil)
		if len(s.tasks) == 0 {
			d.giveBack(&s.trackResult)
			continue
		}
		entries += len(s.tasks)
		first = append(first, s.tasks[0])
	}
	d.depth = min(max((entries+len(tracks)/2)/len(tracks), 1), mostDepth)
	if !q.lanes.add(first...) {
		for _, unstarted := range first {
			q.giveBack(unstarted)
		}
	}
	return err
}

// read fills in the entries, and leases the rows of those that are due.
func (d *dispatcher) read(ctx context.Context, tracks []*track) (map[*track]*task.Pending, error) {
	if err := d.q.store.Read(ctx, tracks); err != nil {
		return nil, err
	}
	var due []*track
	for _, t := range tracks {
		if startsAsTaken(t) && t.Entries[0].Due {
			due = append(due, t)
		}
	}
	if len(due) == 0 {
		return nil, nil
	}
	return d.q.store.Resume(ctx, due)
}

// startsAsTaken reports whether a track's first entry is for the handler whose turn
// and cap it was taken under. Giving the track back mends it if not.
func startsAsTaken(t *track) bool { return len(t.Entries) > 0 && t.Entries[0].Route == t.Route }
