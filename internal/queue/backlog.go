package queue

import (
	"cmp"
	"slices"
	"time"
)

// backlog is the tasks that wait for one handler, and the rules by which they
// form batches. The lanes' lock guards it.
type backlog struct {
	route *Route
	// singles is the tasks that share no transaction, oldest first.
	singles []*Delivery
	// scopes has those with tasks that wait for a batch or run in one. rotation has the
	// ones with tasks that wait, in the order in which they will be served.
	scopes   map[string]*scopeBacklog
	rotation []*scopeBacklog
	// batchable is how many tasks wait in scopes.
	batchable int

	// lanes is how many run its tasks.
	lanes int
	// batches is how many are running, and inBatch their tasks by key.
	batches int
	inBatch map[scopedKey]*Delivery
	calls   callTime
}

type scopeBacklog struct {
	waiting []*Delivery
	batches int
}

type scopedKey struct{ scope, key string }

func keyOf(d *Delivery) scopedKey { return scopedKey{d.Identity.Scope, d.Identity.Key} }

func newBacklog(r *Route) *backlog {
	b := &backlog{route: r, scopes: map[string]*scopeBacklog{}, inBatch: map[scopedKey]*Delivery{}}
	if r.Size > 1 && r.Handler.Short != nil && r.Pipelines == 0 {
		b.calls.watch(r.Handler)
	}
	return b
}

func (b *backlog) batchesWith(d *Delivery) bool { return b.route.Size > 1 && !d.Alone() }

// scopeOf is the same for the tasks that may share a batch.
func (b *backlog) scopeOf(d *Delivery) string {
	if b.route.Pipelines > 0 {
		return ""
	}
	return d.Identity.Scope
}

// fullBatches is how many batches of the full size the handler can use at once.
func (b *backlog) fullBatches() int { return cmp.Or(b.route.Pipelines, leastBatches) }

func (b *backlog) push(d *Delivery) load {
	d.load, d.since = load{}, time.Now()
	for _, task := range d.withFollowers() {
		d.load.add(loadOf(task))
	}
	if !b.batchesWith(d) {
		b.singles = append(b.singles, d)
		return d.load
	}
	scope := b.scopes[b.scopeOf(d)]
	if scope == nil {
		scope = new(scopeBacklog)
		b.scopes[b.scopeOf(d)] = scope
	}
	if len(scope.waiting) == 0 {
		b.rotation = append(b.rotation, scope)
	}
	scope.waiting = append(scope.waiting, d)
	b.batchable += d.load.tasks
	return d.load
}

// take returns the next job, or nil if nothing should start now.
func (b *backlog) take(freeLanes int) *job {
	if len(b.singles) > 0 {
		return b.takeSingle()
	}
	atOnce := cmp.Or(b.route.Pipelines, b.calls.batchesAtOnce())
	for range b.rotation {
		scope := b.rotation[0]
		b.rotation = b.rotation[1:]
		var j *job
		// A scope with no batch running need not wait: it could not join another's.
		if b.batches < atOnce || scope.batches == 0 {
			j = b.takeBatch(scope, b.batchSize(atOnce, freeLanes))
		}
		if len(scope.waiting) > 0 {
			b.rotation = append(b.rotation, scope)
		}
		if j != nil {
			return j
		}
	}
	return nil
}

// takeSingle removes the oldest single task, and the copies of it that wait. They
// share its claim, where each would otherwise wait for a commit on the same row.
func (b *backlog) takeSingle() *job {
	first := b.singles[0]
	j := &job{from: b, batch: []*Delivery{first}, load: first.load}
	b.singles[0] = nil
	b.singles = slices.DeleteFunc(b.singles[1:], func(d *Delivery) bool {
		if !d.sharesClaimWith(first) {
			return false
		}
		j.batch = append(j.batch, d)
		j.load.add(d.load)
		return true
	})
	return j
}

// batchSize spreads what waits over the lanes, if the handler needs many batches at once.
func (b *backlog) batchSize(atOnce, freeLanes int) int {
	if atOnce == leastBatches && b.route.Pipelines == 0 {
		return b.route.Size
	}
	toStart := max(min(atOnce-b.batches, freeLanes), 1)
	return max(min(b.route.Size*b.fullBatches()/atOnce, b.batchable/toStart), 1)
}

// takeBatch removes a scope's oldest tasks. It leaves a duplicate whose key is in
// a batch that is running, since a whole batch would wait for that one lock.
func (b *backlog) takeBatch(scope *scopeBacklog, size int) *job {
	j := &job{from: b}
	scope.waiting = slices.DeleteFunc(scope.waiting, func(d *Delivery) bool {
		fits := len(j.batch) == 0 || len(j.batch)+d.load.tasks <= size && j.load.bytes+d.load.bytes <= MaxBytes
		if !fits || b.inBatch[keyOf(d)] != nil {
			return false
		}
		j.batch = append(j.batch, d.withFollowers()...)
		j.load.add(d.load)
		return true
	})
	if len(j.batch) == 0 {
		return nil
	}
	for _, d := range j.batch {
		b.inBatch[keyOf(d)] = d
	}
	b.batchable -= j.load.tasks
	b.batches++
	scope.batches++
	return j
}

func (b *backlog) done(j *job) {
	first := j.batch[0]
	if !b.batchesWith(first) {
		return
	}
	for _, d := range j.batch {
		delete(b.inBatch, keyOf(d))
	}
	scope := b.scopes[b.scopeOf(first)]
	b.batches--
	scope.batches--
	if scope.batches == 0 && len(scope.waiting) == 0 {
		delete(b.scopes, b.scopeOf(first))
	}
}

// clear removes all that waits.
func (b *backlog) clear() []*Delivery {
	all := b.singles
	for _, scope := range b.rotation {
		all = append(all, scope.waiting...)
		scope.waiting = nil
	}
	b.singles, b.rotation, b.batchable = nil, nil, 0
	return all
}
