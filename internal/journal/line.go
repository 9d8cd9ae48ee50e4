package journal

import (
	"context"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
)

// A task that a limit has put off is parked like any other, with no time of its own to come
// back at. Its row names the limit's line. Moving a line makes due as many of its oldest tasks
// as the limit has room for. Nothing is reserved for them: they keep their places until
// they have their turns, and a younger task that would take a turn from one is put off too.

const (
	// lineFallback is when a task comes back by itself, if its line has not reached it.
	lineFallback = time.Hour
	// Lines are moved every moveEvery, and soon after a task has joined one. A copy that knows of
	// none looks only for those that a dead copy has left.
	moveEvery   = 500 * time.Millisecond
	moveSoonest = 10 * time.Millisecond
	moveIdlest  = 10 * time.Second
	// moveAhead is how far ahead the turns of a rate are given out.
	moveAhead = 5 * moveEvery / 2
)

// lines is a process's part in the lines of limits.
type lines struct {
	alarm pace.Alarm

	mu sync.Mutex
	// inPlace has the runs with calls that may wait in place, and how many each has.
	inPlace map[*Run]int
}

// LineChanged says that a task has been parked in a line, or has left one without taking its turn.
func (l *Ledger) LineChanged() { l.lines.alarm.Ring(moveSoonest) }

// MoveLines keeps the lines moving that the consumer's tasks stand in, until ctx ends.
func (l *Ledger) MoveLines(ctx context.Context) {
	l.lines.alarm.Repeat(ctx, 0, func() time.Duration {
		start := time.Now()
		bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), moveIdlest)
		defer cancel()
		found, woken, err := moveLines(bounded, l.DB, l.mover())
		if woken > 0 {
			l.MadeDue()
		}
		pace.Sleep(ctx, min(3*time.Since(start), moveIdlest)) // Thousands of lines must not keep Postgres busy.
		if err == nil && found == 0 {                         // The worker reports an outage.
			return min(l.LeaseLength, moveIdlest)
		}
		return moveEvery
	})
}

// mover is who moves a line.
type mover struct {
	consumer string
	// inPlace is how many of its tasks may wait in place.
	inPlace int
}

func (l *Ledger) mover() mover { return mover{l.Consumer, l.Lanes / 4} }

// startWaiting lets a call keep its task's lane for longer than briefWait, which a quarter of the
// lanes may. The calls of one run count once. It reports false if it may not, or already does.
func (t *turn) startWaiting() bool {
	r, l := t.run, &t.run.lines
	l.mu.Lock()
	defer l.mu.Unlock()
	if t.inPlace || l.inPlace[r] == 0 && len(l.inPlace) >= r.mover().inPlace {
		return false
	}
	if l.inPlace == nil {
		l.inPlace = map[*Run]int{}
	}
	l.inPlace[r]++
	t.inPlace, t.request.Patience = true, limitPatience
	return true
}

func (t *turn) stopWaiting() {
	if !t.inPlace {
		return
	}
	l := &t.run.lines
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inPlace[t.run]--
	if l.inPlace[t.run] == 0 {
		delete(l.inPlace, t.run)
	}
}

// canBeParked is false for a request and in a program with no worker.
func (r *Run) canBeParked() bool { return r.isTask() && !r.Caller.StoredAt.IsZero() }
