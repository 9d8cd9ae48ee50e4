package queue

import (
	"slices"
	"sync"
	"time"
)

// lanes decides what runs next. A lane runs one task or one batch, and there are
// as many as the concurrency. How many tasks the lanes ask for is in demand.go.
//
// Tasks wait here for a lane. But where fresh ones come straight from the feed, those
// that are due wait in Postgres, and are taken only for a lane that has been reserved.
// While both sorts want more, each gets half.
type lanes struct {
	process func([]*Delivery)
	running sync.WaitGroup
	// roomy and emptied are signalled when there may be room for a pull, and for the queue's tasks.
	roomy, emptied chan struct{}

	mu       sync.Mutex
	backlogs []*backlog
	byRoute  map[*Route]*backlog
	// rotation has the backlogs in the order in which next tries them, and latest is the one that grew last.
	rotation []*backlog
	latest   *backlog

	limit, busy int
	due         dueShare
	// waiting is the fresh tasks with no lane yet, and started those with one.
	waiting, started load
	// batchedBytes is the part of started that is in batches.
	batchedBytes   int
	finished       throughput
	paused, closed bool
}

// load is an amount of tasks.
type load struct{ tasks, bytes int }

func (l *load) add(other load) { l.tasks, l.bytes = l.tasks+other.tasks, l.bytes+other.bytes }

func (l *load) remove(other load) { l.add(load{-other.tasks, -other.bytes}) }

// dueShare is the part that due tasks have in the lanes.
type dueShare struct {
	// busy is the lanes that run one, or are reserved.
	busy int
	// asking is set while reserve finds no lane, and backedUp while more may be due than were taken.
	asking, backedUp bool
	// hasOddLane says who gets the lane that cannot be halved: the sort that did not start last.
	hasOddLane bool
}

// job is what one lane runs.
type job struct {
	batch []*Delivery
	// from is nil for a due task.
	from *backlog
	load load
}

func (j *job) batchedBytes() int {
	if j.batch[0].Route.Size == 1 {
		return 0
	}
	return j.load.bytes
}

func (l *lanes) open(limit int, routes []*Route, process func([]*Delivery)) {
	l.limit, l.process = limit, process
	l.roomy, l.emptied = make(chan struct{}, 1), make(chan struct{}, 1)
	l.byRoute = map[*Route]*backlog{}
	for _, r := range routes {
		l.byRoute[r] = newBacklog(r)
		l.backlogs = append(l.backlogs, l.byRoute[r])
	}
	l.rotation, l.latest = slices.Clone(l.backlogs), l.backlogs[0]
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// add takes fresh tasks, unless the lanes have closed.
func (l *lanes) add(tasks ...*Delivery) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return false
	}
	for _, d := range tasks {
		l.latest = l.byRoute[d.Route]
		l.waiting.add(l.latest.push(d))
	}
	l.fill()
	return true
}

// fill starts a lane for each job that can run.
func (l *lanes) fill() {
	for j := l.next(); j != nil; j = l.next() {
		l.running.Go(func() { l.run(j) })
	}
}

// next takes a lane and fresh tasks for it, from the handler that has the fewest lanes.
// Equals go in rotation. With rotation alone, slow jobs would soon hold every lane, and a quick
// handler would start one task for each of theirs that ends.
func (l *lanes) next() *job {
	free := l.limit - l.busy - l.keptForDue()
	if l.waiting.tasks == 0 || free <= 0 {
		return nil
	}
	slices.SortStableFunc(l.rotation, func(a, b *backlog) int { return a.lanes - b.lanes })
	for i, b := range l.rotation {
		j := b.take(free)
		if j == nil {
			continue
		}
		l.rotation = append(slices.Delete(l.rotation, i, i+1), b)
		b.lanes++
		l.waiting.remove(j.load)
		l.started.add(j.load)
		l.batchedBytes += j.batchedBytes()
		l.busy++
		l.due.hasOddLane = true
		return j
	}
	return nil
}

// keptForDue is how many free lanes fresh tasks must leave alone.
func (l *lanes) keptForDue() int {
	share := l.limit / 2
	if l.due.hasOddLane {
		share = (l.limit + 1) / 2
	}
	lacking := max(share-l.due.busy, 0)
	switch {
	case l.due.backedUp:
		return lacking
	case l.due.asking:
		return min(lacking, 1)
	}
	return 0
}

// run is one lane. It goes on for as long as there are jobs.
func (l *lanes) run(j *job) {
	for j != nil {
		start := time.Now()
		l.process(j.batch)
		j = l.done(j, time.Since(start))
	}
}

// done frees a job's lane, and returns the next job for it.
func (l *lanes) done(j *job, took time.Duration) *job {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.busy--
	if j.from == nil {
		l.due.busy--
	} else {
		j.from.lanes--
		j.from.done(j)
		l.started.remove(j.load)
		l.batchedBytes -= j.batchedBytes()
	}
	if took < quick {
		l.finished.add(len(j.batch))
	}
	next := l.next()
	l.fill()
	signal(l.emptied)
	if l.demand().Tasks > 0 {
		signal(l.roomy)
	}
	return next
}

// reserve takes up to n free lanes for due tasks, if any are wanted. Unless it returns 0, startReserved must follow.
func (l *lanes) reserve(wanted bool, n int) (got int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !wanted {
		l.due.asking, l.due.backedUp = false, false
		l.fill()
		return 0
	}
	got = min(n, l.limit-l.busy)
	l.busy += got
	l.due.busy += got
	l.due.asking = got == 0
	if got == 0 {
		signal(l.roomy) // Fresh tasks get their half only if some are waiting.
	}
	return got
}

// startReserved runs due tasks in lanes from reserve, unless the lanes have closed, and frees the rest.
func (l *lanes) startReserved(due []*Delivery, reserved int, moreAreDue bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if reserved == 0 {
		return true
	}
	if l.closed {
		due = nil
	}
	for _, d := range due {
		l.running.Go(func() { l.run(&job{batch: []*Delivery{d}}) })
	}
	l.busy -= reserved - len(due)
	l.due.busy -= reserved - len(due)
	l.due.backedUp, l.due.hasOddLane = moreAreDue, false
	l.fill()
	signal(l.roomy)
	return !l.closed
}

// clear returns the tasks that have not started. With closing, the lanes take no more.
func (l *lanes) clear(closing bool) (unstarted []*Delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, b := range l.backlogs {
		unstarted = append(unstarted, b.clear()...)
	}
	l.closed, l.waiting = l.closed || closing, load{}
	return unstarted
}

// wait reports whether all lanes have ended within most.
func (l *lanes) wait(most time.Duration) bool {
	ended := make(chan struct{})
	go func() { l.running.Wait(); close(ended) }()
	select {
	case <-ended:
		return true
	case <-time.After(most):
		return false
	}
}
