package engine

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/semel/semel/internal/store"
)

// A task that kills its process takes its neighbours with it, and afterwards
// they all look alike. So a crash costs nothing at first. Tasks that have seen
// several run in ever smaller company, and only one that ran with no other
// suspect beside it spends an attempt. Tasks with no such past run freely.
const (
	// suspectDeliveries is the delivery from which a short task gets a lease,
	// and with it a count of its crashes.
	suspectDeliveries = 4
	suspectCrashes    = 2
	// Each further crash divides a long task's company by this.
	companyShrinks = 8
	wholeProcess   = 1 << 30
	suspectWait    = 500 * time.Millisecond
)

// company is how many suspects with this many crashes may run at once.
func (e *Engine) company(h *Handler, crashes int) int {
	n := e.Concurrency
	for range min(crashes-suspectCrashes+1, 10) {
		n /= companyShrinks
	}
	if h.Long == nil || n < 1 {
		return 1
	}
	return n
}

var errNotItsTurn = errors.New("it has been through several crashes, and waits to run apart from others that have")

var errCrashed = errors.New("the process died each time this task ran, with no other suspect beside it")

// admit waits for a suspect's turn. It returns a verdict if the task is not to
// run, and otherwise the function that ends the turn.
func (e *Engine) admit(ctx context.Context, h *Handler, t *Task) (leave func(), verdict *Park) {
	crashes, attempts := t.progress.Crashes, t.progress.Attempts
	if crashes < suspectCrashes || t.Request {
		return func() {}, nil
	}
	if crashes > suspectCrashes && e.company(h, crashes-1) == 1 && attempts >= e.MaxAttempts {
		return nil, &Park{State: store.Dead, Reason: store.ReasonCrashed, Err: errCrashed}
	}
	company := e.company(h, crashes)
	if company == 1 {
		attempts++
	}
	weight := int64(wholeProcess / company)
	// Suspects that waited for long would fill the lanes and keep out new tasks.
	waiting, stop := context.WithTimeout(ctx, suspectWait)
	defer stop()
	if e.suspects.Acquire(waiting, weight) != nil {
		verdict = Interrupted(errNotItsTurn)
		verdict.Wait, verdict.unrun = 2*suspectWait+rand.N(4*suspectWait), true
		return nil, verdict
	}
	bounded, cancel := e.Detached(ctx)
	defer cancel()
	held, err := e.Store.Charge(bounded, store.Lease{ID: t.id, Token: t.token}, crashes+1, attempts)
	if err != nil || !held {
		e.suspects.Release(weight)
		return nil, Interrupted(errors.Join(ErrLeaseLost, err))
	}
	return func() { e.suspects.Release(weight) }, nil
}
