package eino

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
)

// Approval parks the task until a signal brings a [Verdict] on one call. A refusal or a
// timeout reaches the model, and the tool is not called.
type Approval struct {
	// Subject, if set, is sent a [Request] for each call.
	Subject string
	// Timeout is how long a person has. 0 means for ever.
	Timeout time.Duration
	// Unless, if set, lets a call go ahead unasked. It must depend on the arguments alone.
	Unless func(arguments string) bool
}

// Request asks for a [Verdict], as JSON.
type Request struct {
	// Scope and Key are the task's, and Signal is the name under which to answer.
	Scope  string `json:"scope,omitempty"`
	Key    string `json:"key"`
	Signal string `json:"signal"`

	Tool      string          `json:"tool"`
	Arguments json.RawMessage `json:"arguments"`
}

// Verdict is the payload of the signal that answers a [Request].
type Verdict struct {
	Approved bool `json:"approved"`
	// Reason is shown to the model with a refusal.
	Reason string `json:"reason,omitempty"`
}

// approve returns a permanent error if the call may not be made.
func (c *call) approve(ctx context.Context) error {
	a := c.tool.Approval
	if a == nil || a.Unless != nil && a.Unless(c.arguments) {
		return nil
	}
	signal := "approve-" + c.step
	if a.Subject != "" {
		id := semel.FromContext(ctx)
		request, _ := json.Marshal(Request{Scope: id.Scope, Key: id.Key, Signal: signal, Tool: c.name, Arguments: c.input.Arguments}) // The arguments are valid.
		if err := await.Emit(ctx, "ask-"+c.step, a.Subject, request); err != nil {
			return runError{err}
		}
	}
	verdict, err := await.Signal[Verdict](ctx, signal, a.Timeout)
	switch {
	case errors.Is(err, await.ErrTimeout):
		return semel.Permanent(errors.New("nobody approved this call in time"))
	case err != nil:
		return runError{err}
	case !verdict.Approved:
		return semel.Permanent(errors.New(strings.TrimSpace("a person refused this call. " + verdict.Reason)))
	}
	return nil
}
