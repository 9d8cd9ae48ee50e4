package consumer

import (
	"bytes"
	"slices"
	"time"
)

// backlog is the tasks that wait for one handler, and the rules by which they
// form batches. The lanes' lock guards it.
type backlog struct {
	route *route
	// singles is the tasks that share no transaction, oldest first.
	singles []waiter
	// scopes has those with tasks that wait for a batch or run in one. turns has the
	// ones with tasks that wait, in the order in which they will be served.
	scopes map[string]*scopeBacklog
	turns  []*scopeBacklog
	// batchable is how many tasks wait in scopes.
	batchable int

	// lanes is how many run its tasks.
	lanes int
	// batches is how many are running, and inBatch their tasks by key.
	batches int
	inBatch map[scopedKey]*delivery
	calls   callTime
}

type waiter struct {
	*delivery
	load  load
	since time.Time
}

type scopeBacklog struct {
	waiting []waiter
	batches int
}

type scopedKey struct{ scope, key string }

func keyOf(d *delivery) scopedKey { return scopedKey{d.Identity.Scope, d.Identity.Key} }

func newBacklog(r *route) *backlog {
	b := &backlog{route: r, scopes: map[string]*scopeBacklog{}, inBatch: map[scopedKey]*delivery{}}
	if r.size > 1 && r.handler.Short != nil {
		b.calls.watch(r.handler)
	}
	return b
}

// loadOf counts a message's subject and headers too, which may outweigh its payload.
func loadOf(d *delivery) load {
	bytes := len(d.Message.Subject) + len(d.Message.Payload)
	for name, values := range d.Message.Header {
		for _, value := range values {
			bytes += len(name) + len(value)
		}
	}
	return load{tasks: 1, bytes: bytes}
}

// withFollowers is d and the tasks that must come after it in its batch.
func (d *delivery) withFollowers() []*delivery {
	if d.stretch != nil {
		return d.stretch.tasks
	}
	return []*delivery{d}
}

func (b *backlog) batchesWith(d *delivery) bool { return b.route.size > 1 && !d.Alone() }

func (b *backlog) push(d *delivery) load {
	w := waiter{delivery: d, since: time.Now()}
	for _, task := range d.withFollowers() {
		w.load.add(loadOf(task))
	}
	if !b.batchesWith(d) {
		b.singles = append(b.singles, w)
		return w.load
	}
	scope := b.scopes[d.Identity.Scope]
	if scope == nil {
		scope = new(scopeBacklog)
		b.scopes[d.Identity.Scope] = scope
	}
	if len(scope.waiting) == 0 {
		b.turns = append(b.turns, scope)
	}
	scope.waiting = append(scope.waiting, w)
	b.batchable += w.load.tasks
	return w.load
}

// take returns the next job, or nil if nothing should start now.
func (b *backlog) take(freeLanes int) *job {
	if len(b.singles) > 0 {
		return b.takeSingle()
	}
	atOnce := b.calls.batchesAtOnce()
	for range b.turns {
		scope := b.turns[0]
		b.turns = b.turns[1:]
		var j *job
		// A scope with no batch running need not wait: it could not join another's.
		if b.batches < atOnce || scope.batches == 0 {
			j = b.takeBatch(scope, b.batchSize(atOnce, freeLanes))
		}
		if len(scope.waiting) > 0 {
			b.turns = append(b.turns, scope)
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
	j := &job{route: b.route, from: b, batch: []*delivery{first.delivery}, load: first.load}
	b.singles[0] = waiter{}
	b.singles = slices.DeleteFunc(b.singles[1:], func(w waiter) bool {
		if !w.sharesClaimWith(first.delivery) {
			return false
		}
		j.batch = append(j.batch, w.delivery)
		j.load.add(w.load)
		return true
	})
	return j
}

func (d *delivery) sharesClaimWith(other *delivery) bool {
	sameTask := keyOf(d) == keyOf(other) && d.Identity.Hop == other.Identity.Hop
	return sameTask && bytes.Equal(d.Fingerprint, other.Fingerprint) && d.isPlain() && other.isPlain()
}

// isPlain reports whether a task comes straight from the broker, with no past.
func (d *delivery) isPlain() bool { return d.stretch == nil && !d.Alone() }

// batchSize spreads what waits over the lanes, if the handler needs many batches at once.
func (b *backlog) batchSize(atOnce, freeLanes int) int {
	if atOnce == leastBatches {
		return b.route.size
	}
	toStart := max(min(atOnce-b.batches, freeLanes), 1)
	return max(min(b.route.size*leastBatches/atOnce, b.batchable/toStart), 1)
}

// takeBatch removes a scope's oldest tasks. It leaves a duplicate whose key is in
// a batch that is running, since a whole batch would wait for that one lock.
func (b *backlog) takeBatch(scope *scopeBacklog, size int) *job {
	j := &job{route: b.route, from: b}
	scope.waiting = slices.DeleteFunc(scope.waiting, func(w waiter) bool {
		fits := len(j.batch) == 0 || len(j.batch)+w.load.tasks <= size && j.load.bytes+w.load.bytes <= maxBytes
		if !fits || b.inBatch[keyOf(w.delivery)] != nil {
			return false
		}
		j.batch = append(j.batch, w.withFollowers()...)
		j.load.add(w.load)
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
	scope := b.scopes[first.Identity.Scope]
	b.batches--
	scope.batches--
	if scope.batches == 0 && len(scope.waiting) == 0 {
		delete(b.scopes, first.Identity.Scope)
	}
}

// clear removes all that waits.
func (b *backlog) clear() (removed []*delivery) {
	all := b.singles
	for _, scope := range b.turns {
		all = append(all, scope.waiting...)
		scope.waiting = nil
	}
	for _, w := range all {
		removed = append(removed, w.delivery)
	}
	b.singles, b.turns, b.batchable = nil, nil, 0
	return removed
}
