package task

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/schema"
)

// A task that kills its process takes its neighbours with it, and afterwards
// they all look alike. So a crash costs nothing at first. A task that has seen
// several is a suspect, and the more it has seen, the fewer other suspects run
// beside it. Only one that ran as the sole suspect spends an attempt. Tasks with
// no such past run freely.
//
// Deliveries alone make no suspect. Restarts and lost acks bring back thousands of
// messages at once, most of which never ran, and suspects run one at a time.
const (
	// countedDeliveries is the delivery from which a short task gets a lease,
	// and with it a count of its crashes. The next crash makes it a suspect.
	countedDeliveries = 4
	suspectCrashes    = 2
	// Each further crash divides the number of long suspects at once by this.
	suspectsShrink = 8
	// allSuspects is the weight of a suspect that runs with no other.
	allSuspects = 1 << 30
	suspectWait = 500 * time.Millisecond
)

// mayHaveCrashed reports whether a message that has no count of its crashes
// may have caused some.
func (a *Arrival) mayHaveCrashed() bool {
	return a.Deliveries >= countedDeliveries || a.row != nil && a.row.Crashes >= suspectCrashes
}

// suspectsAtOnce is how many suspects like t, with this many crashes, may run at once.
func (e *Engine) suspectsAtOnce(t *task, crashes int) int {
	if !t.runsLong() {
		return 1
	}
	n := e.Concurrency
	for range min(crashes-suspectCrashes+1, 10) {
		n /= suspectsShrink
	}
	return max(n, 1)
}

var (
	errWaitsForSuspects = errors.New("it has been through several crashes, and waits to run apart from others that have")
	errCrashed          = errors.New("the process died each time this task ran, with no other suspect beside it")
)

// admit sets how a leased task goes on. A suspect first waits for the others, and
// has the crash that it may cause counted.
func (e *Engine) admit(t *task) {
	t.step = runShort
	if t.runsLong() {
		t.step = runLong
	}
	crashes, attempts := t.progress.Crashes, t.progress.Attempts
	if crashes < suspectCrashes || t.Request {
		return
	}
	crashedAlone := crashes > suspectCrashes && e.suspectsAtOnce(t, crashes-1) == 1
	if crashedAlone && attempts >= e.MaxAttempts {
		t.decide(Decision{Next: Dead, Reason: schema.ReasonCrashed, Err: errCrashed})
		return
	}
	atOnce := e.suspectsAtOnce(t, crashes)
	if atOnce == 1 {
		attempts++
	}
	weight := int64(allSuspects / atOnce)
	// Suspects that waited for long would fill the lanes and keep out new tasks.
	waiting, stop := context.WithTimeout(t.lease.ctx, suspectWait)
	defer stop()
	if e.suspects.Acquire(waiting, weight) != nil {
		t.decide(Decision{
			Next: Retry, Reason: schema.ReasonInterrupted, Err: errWaitsForSuspects, cost: notRun, After: 2*suspectWait + rand.N(4*suspectWait),
		})
		return
	}
	t.lease.releaseSuspect = func() { e.suspects.Release(weight) }

	bounded, cancel := e.Detached(t.lease.ctx)
	defer cancel()
	held, err := chargeCrash(bounded, e.DB, t.lease.Lease, crashes+1, attempts)
	if err != nil || !held {
		t.decide(Decision{
			Next: Retry, Reason: schema.ReasonInterrupted, Err: errors.Join(journal.ErrLeaseLost, err), cost: stall,
		})
	}
}
