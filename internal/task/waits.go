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
var listeners sync.Map // *Engine -> func(committed bool)

// Listen has notify called when this process writes wakeups in the engine's schema.
func (e *Engine) Listen(notify func(committed bool)) (stop func()) {
	listeners.Store(e, notify)
	return func() { listeners.Delete(e) }
}

// ExpectWakeups tells this process's workers on a schema of wakeups that are about
// to be committed.
func ExpectWakeups(schema string) { notifyListeners(schema, false) }

// announceWakeups tells them of some that have been.
func announceWakeups(schema string) { notifyListeners(schema, true) }

// MadeDue implements [journal.Host].
func (e *Engine) MadeDue() { announceWakeups(e.DB.Schema()) }

func notifyListeners(schema string, committed bool) {
	for engine, notify := range listeners.Range {
		if engine.(*Engine).DB.Schema() == schema {
			notify.(func(bool))(committed)
		}
	}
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
