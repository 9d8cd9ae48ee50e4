package task

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

const (
	// WakeupPoll is how often a worker whose tasks can wait looks for wakeups from
	// other processes.
	WakeupPoll = 600 * time.Millisecond
	// A wakeup from this process is looked for often, and then ever less so, since
	// only its sender knows when its transaction commits.
	firstLook   = 5 * time.Millisecond
	expectedFor = 2 * time.Second
)

// listeners is the engines of this process that take due tasks.
var listeners sync.Map // *Engine -> func(time.Duration)

// Listen has ring called when the next TakeDue should come sooner than it said.
func (e *Engine) Listen(ring func(within time.Duration)) (stop func()) {
	listeners.Store(e, ring)
	return func() { listeners.Delete(e) }
}

// ExpectWakeups tells this process's workers on a schema of wakeups that are about
// to be committed.
func ExpectWakeups(schema string) {
	for engine := range listeners.Range {
		if e := engine.(*Engine); e.DB.Schema() == schema {
			e.due.expected.Store(time.Now().UnixNano())
		}
	}
	announceWakeups(schema)
}

// announceWakeups tells them of some that have been.
func announceWakeups(schema string) {
	for engine, ring := range listeners.Range {
		if engine.(*Engine).DB.Schema() == schema {
			ring.(func(time.Duration))(firstLook)
		}
	}
}

// wake makes due the tasks that can go on, and says how soon to look again.
func (e *Engine) wake(ctx context.Context, taken Taken) (next time.Duration, err error) {
	next = taken.Next
	sooner := func(d time.Duration) {
		if next == 0 || d < next {
			next = d
		}
	}
	if since := time.Since(time.Unix(0, e.due.expected.Load())); since < expectedFor {
		sooner(max(firstLook, since/4))
	}
	if taken.HasWakeups {
		sooner(time.Nanosecond)
		err = journal.Wake(ctx, e.DB, e.Name, &e.due.cursors.Wakeups)
	}
	if pg.LockTimeout(err) || pg.Collision(err) { // The wakeups are still there.
		return next, nil
	}
	return next, err
}

// Reserve implements wait.Host.
func (r *Run) Reserve(row *message.Outgoing) (done func(committed bool)) {
	if r.Engine.Relay == nil {
		return func(bool) {}
	}
	return r.Engine.Relay.Reserve([]*message.Outgoing{row})
}

// Fail implements wait.Host.
func (r *Run) Fail(reason schema.Reason, err error) error {
	return r.Spoil(semel.Permanent(Fatal(reason, err)))
}

// mustWait is the error of a run that has open waits. It wraps whatever else keeps
// the run from finishing.
type mustWait struct {
	*journal.Parking
	other error
}

func (m *mustWait) Error() string { return errors.Join(m.other, m.Err).Error() }
func (m *mustWait) Unwrap() error { return cmp.Or(m.other, journal.ErrWaiting) }
