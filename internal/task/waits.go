package task

import (
	"cmp"
	"errors"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/schema"
)

// listeners is the engines of this process that take due tasks.
var listeners sync.Map // *Engine -> func()

// Listen has notify called when this process has committed wakeups in the engine's schema.
func (e *Engine) Listen(notify func()) (stop func()) {
	listeners.Store(e, notify)
	return func() { listeners.Delete(e) }
}

// announceWakeups tells this process's workers on a schema of wakeups that have been committed.
func announceWakeups(schema string) {
	for engine, notify := range listeners.Range {
		if engine.(*Engine).DB.Schema() == schema {
			notify.(func())()
		}
	}
}

// MadeDue implements [journal.Host].
func (e *Engine) MadeDue() { announceWakeups(e.DB.Schema()) }

// Reserve implements wait.Host.
func (r *Run) Reserve(row *message.Outgoing) (done func(commit error)) {
	if r.Engine.Relay == nil {
		return func(error) {}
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
