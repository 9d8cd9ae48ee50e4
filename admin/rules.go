package admin

import (
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/schema"
)

// A refusal says why an action does not apply to a record, or is empty if it
// does. The lists, the dry run and the action under its locks all ask the same one.
type refusal[R record] func(Action, R) string

func allowed[R record](r R, refuse refusal[R], actions ...Action) []Action {
	ok := []Action{}
	for _, action := range actions {
		if refuse(action, r) == "" {
			ok = append(ok, action)
		}
	}
	return ok
}

const skipUnknownCall = "it would be parked again for its unknown call; resolve that, or after a deploy that can settle it, select the task by its reason"

// waitsForOutcome reports whether the task is parked for a call whose outcome is still in doubt.
func (t *Task) waitsForOutcome() bool {
	return t.inDoubt && !t.request && (t.Reason == string(schema.ReasonEffectUnknown) || t.Reason == string(schema.ReasonEffectPartial))
}

func taskRefusal(action Action, t *Task) string {
	switch {
	case t.State == string(schema.Queued):
		return "it is queued, and has yet to run; cancel it, or deal with the task that it is behind"
	case t.State == string(schema.Running):
		return "a worker is running it"
	case t.State == string(schema.Waiting) && action == Redrive:
		return "it is waiting, and would only wait again; signal or cancel it"
	case t.keyTaken && action == Redrive:
		return "its key still belongs to another message, so it would be a conflict again; send it under a new key, and discard this copy"
	case t.waitsForOutcome() && action == Redrive:
		return skipUnknownCall
	case t.State == string(schema.Held) && t.Reason == string(schema.ReasonLookAlike) && action == Redrive:
		return "it would be held again; approve or reject its look-alike"
	case t.request && action != Discard:
		return "it is a request, which only its caller can retry"
	case t.aside && action == Abandon:
		return "it has never run, so there is nothing to undo; discard it"
	case t.inDoubt && action == Discard:
		return "it has an unknown effect; resolve that first"
	}
	return ""
}

func effectRefusal(action Action, e *Effect) string {
	lookAlike := e.Reason == string(schema.ReasonLookAlike)
	switch deciding := action == Approve || action == Reject; {
	case action == Acknowledge && e.Reason != string(schema.ReasonNoUndo):
		return "it is no call that stands after a cancel"
	case action == Acknowledge:
		return ""
	case e.Reason == string(schema.ReasonNoUndo):
		return "it is done, and stands; acknowledge it"
	case deciding && !lookAlike:
		return "it is " + e.State + ", and no held look-alike"
	case deciding:
		return ""
	case lookAlike:
		return "it is a look-alike that was never called; approve or reject it"
	case e.State == string(journal.EffectCalling):
		return "its call is still in flight"
	case action == ResolveAbsent && !e.AbsentAt.IsZero():
		return "it has been resolved as absent, which takes effect at " + e.AbsentAt.UTC().Format(time.RFC3339)
	case action == ResolveDone && e.unreadable, e.saidAbsent:
		return ""
	case e.Reason == "":
		return "it is already known to be " + e.State
	}
	return ""
}

func messageRefusal(action Action, m *Message) string {
	switch {
	case action == Republish && m.State != stateSent:
		return "it has not been sent"
	case action == Republish && m.forgotten:
		return "a consumer has purged keys as new as this message, and might run it twice"
	case action == Republish:
		return ""
	case m.State != stateStuck:
		return "it is " + m.State + ", and not stuck"
	case m.claimed:
		return "a relay is sending it; try again"
	}
	return ""
}
