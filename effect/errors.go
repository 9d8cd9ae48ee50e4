package effect

import (
	"encoding/json"
	"fmt"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
)

// What [Effect.Do] can answer besides the call's own result. Match them with
// [errors.Is].
var (
	// ErrUnknown means that this call, or another of the same task, may or may
	// not have taken effect, and that this is not settled yet.
	ErrUnknown = journal.ErrUnknown
	// ErrHeld means that the call resembles an earlier one and waits for a person.
	ErrHeld = journal.ErrHeld
	// ErrPaused means that the call was not made, because an operator has paused
	// it or its task, or because its provider has left too many in a row unanswered.
	ErrPaused = journal.ErrPaused
	// ErrLimited means that the call or memo was not made, because its [Limit] has no
	// room soon. [semel.Classify] tells a program with no worker when to try again.
	ErrLimited = journal.ErrLimited
	// ErrRejected means that the provider or a person has refused the call for
	// good. A replay has the text of the first error. It matches that error too, if the task went on from it.
	ErrRejected = journal.ErrRejected
	// ErrUndone means that the call was made, and reversed when its task was
	// abandoned.
	ErrUndone = journal.ErrUndone
)

// InputError says that a label was used before with another input, in a call that has
// not failed. No call is made. It is [semel.Permanent] once the recorded call is settled; until then it
// comes with [ErrUnknown] or [ErrHeld].
type InputError struct {
	// Effect and Label name the record.
	Effect, Label string
	// Input is what was recorded.
	Input json.RawMessage
	// Output is what that call returned, or nil if it is not done.
	Output json.RawMessage

	differing canon.Members
}

func (e *InputError) Error() string {
	return fmt.Sprintf("semel: effect %s (%s) was recorded with another input%s; memoise what the input comes from, or name the Fields that matter",
		e.Effect, e.Label, e.differing.Clause())
}
