package semeltest

import (
	"errors"
	"fmt"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/schema"
)

var errDrilled = semel.Definite(errors.New("semeltest: the drill fails this call once"))

// FailedCall is the name of the effect or memo whose call a [Drill] has failed in this round, or "".
// It is for an invariant that must then allow for a fallback, or for a step that is left out.
func (e *Env) FailedCall() string {
	if e.calls == nil || !e.calls.hasTripped() {
		return ""
	}
	return e.calls.target.name
}

func (e *Env) meddler() probe.Meddler {
	return probe.Meddler{Reruns: e.reruns, Fail: func(call probe.Event) error {
		if e.calls.trips(call) {
			return errDrilled
		}
		return nil
	}}
}

// rerunAfterEachStep runs the rounds in which handlers must retrace their steps: one in which all
// calls succeed, and one for each call, which fails once.
func (d *drill) rerunAfterEachStep(calls []crashPoint) {
	d.t.Helper()
	if !d.round("with a rerun after each step", func(e *Env) { e.reruns = true }) {
		return // The others would fail for the same cause.
	}
	for _, call := range calls {
		wire := &tripwire{target: call}
		name := fmt.Sprintf("with a failed %s, and a rerun after each step", call)
		if d.round(name, func(e *Env) { e.calls, e.reruns = wire, true }) && !wire.tripped {
			d.reportMissed(call)
		}
	}
}

// strayed returns an error if a task is held because a rerun took another path. No invariant
// can allow for that, since nothing was unknown.
func (e *Env) strayed() error {
	e.t.Helper()
	if e.reruns && slices.ContainsFunc(e.Parked(), func(task ParkedTask) bool { return task.Reason == string(schema.ReasonUnreachedCall) }) {
		return errors.New("a rerun did not retrace the run before it")
	}
	return nil
}
