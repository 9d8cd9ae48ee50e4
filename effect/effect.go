// Package effect records outside calls before they are made, so that a retry
// never repeats one blind.
//
// An [Effect] is a call that changes something which cannot be rolled back: a
// charge, an email, a booking. [Memo] is for a call that changes nothing but
// answers differently each time, such as one to a model. Both work in a long
// handler of package consumer, behind the HTTP and gRPC middleware, and in any
// program under [Ledger.Context].
package effect

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
)

// Effect declares an outside call. Write it once, as a literal, and do not
// change it afterwards. Inputs and outputs are stored as JSON, up to 8 MiB each,
// so keep credentials out of them. An input that JSON would not give back whole is
// refused. Such an output holds the task for a person, and its call stands.
//
// Each function gets a reference: a UUID that is the same on every attempt. Send
// it to the provider, as its idempotency key or in a field that can be searched.
// Each gets a context that ends after Timeout and no sooner, since cutting a
// call short would only make its outcome unknown.
type Effect[In, Out any] struct {
	// Name identifies the effect in the ledger. It is required.
	Name string

	// FormerNames are the names that the effect had before. A call that was made
	// under one of them is replayed, settled and undone as this effect's. Without
	// this, changing Name forgets every call that was made.
	FormerNames []string

	// Call makes the call. It is required, and its error decides what follows:
	//
	//   - [semel.Definite] or [semel.RetryAfter]: nothing was done. It may be
	//     called again.
	//   - [semel.Permanent]: nothing was done or ever will be. The error is replayed.
	//   - Any other error, a panic or a crash: the outcome is unknown.
	Call func(ctx context.Context, reference string, in In) (Out, error)

	// Lookup asks the provider what became of a call whose outcome is unknown.
	// Its Out counts only with [Done], and an error is no answer. Without Lookup
	// or KeyWindow, an unknown outcome is held for a person.
	Lookup func(ctx context.Context, reference string, in In) (Out, Status, error)

	// Cleanup removes whatever a failed call may have left behind. It runs before
	// every retry, within that attempt's Timeout, and must be safe to repeat.
	Cleanup func(ctx context.Context, reference string, in In) error

	// Undo reverses a call that was done, when its task is abandoned. It is an
	// outside call too: it has a reference of its own, and its errors mean what
	// Call's do. A worker refuses the call unless the effect is in its Config.Effects.
	Undo func(ctx context.Context, reference string, in In, out Out) error

	// UndoLookup is to Undo what Lookup is to Call. Without it, an undo whose
	// outcome is unknown is held for a person.
	UndoLookup func(ctx context.Context, reference string, in In, out Out) (Status, error)

	// KeyWindow is how long the provider promises to deduplicate calls with one
	// reference. Inside it, an unknown outcome is settled by calling again. Leave
	// it 0 unless that promise is made: a wrong value repeats calls.
	KeyWindow time.Duration

	// AssumeDone takes a call for done, with the zero Out, where its unknown outcome
	// would hold the task. It is for a cheap call that is better lost than doubled.
	AssumeDone bool

	// Timeout bounds one call, from when it is made. The default is 30 seconds.
	Timeout time.Duration

	// Settle is how long after its timeout a call may still take effect at the
	// provider. Until then neither Lookup's [Absent] nor a person's counts. The
	// default is one minute; too short a time repeats calls.
	Settle time.Duration

	// Fields names the members of the input, as dotted JSON paths, that make it
	// the same call. The default is all of it. If a retry differs only elsewhere,
	// the recorded input is used.
	Fields []string

	// PauseAfter is how many different calls in a row may end unknown before the
	// effect pauses, in every process and scope, until a trial call succeeds. The default is 5.
	PauseAfter int

	// Limit, if set, bounds the calls over all processes.
	Limit Limit

	// LookAlike, if set, guards against one intent arriving under two keys or labels.
	LookAlike *LookAlike[In]
}

// LookAlike says when a call is suspiciously like an earlier one in the same
// scope, under another key or label, that did or may have done something.
type LookAlike[In any] struct {
	// Exact returns the values that two calls must share. It is required.
	Exact func(in In) []string
	// Close, if set, must also be true of the two inputs. It is asked about the
	// newest 1,000 calls that share Exact.
	Close func(earlier, later In) bool
	// Window is how long a call is remembered for this. It is required.
	Window time.Duration
	// ReportOnly logs and records the likeness, and lets the call go ahead. By
	// default it is held until a person approves or rejects it.
	ReportOnly bool
}

// Status is what a lookup found.
type Status int

const (
	// Unknown means that the provider cannot say yet. It is asked again later.
	Unknown Status = iota
	// Done means that the call took effect.
	Done
	// Absent means that the call left no trace.
	Absent
	// Partial means that the call got part of the way. With a Cleanup it is
	// tried again, and without one it is held for a person.
	Partial
)

// Do makes the call, unless the ledger knows its outcome for the key and scope
// of ctx and this label. Tasks share that record along a handoff, or through
// [semel.WithKey]. Any other consumer's task that comes to it is held.
//
// The label names the business intent ("order-123"), and must be the same on
// every attempt. Do is refused while the task's transaction is open.
//
// After a definite failure, return the error to have the call tried again, or go on:
// with the same label, with other input, or with another effect. A later run is then
// given the same failure, and no call is made.
//
// If the error wraps [ErrUnknown], [ErrHeld] or [ErrPaused], the task's other
// effects and new memos are refused, and the task is parked whatever its handler
// returns. [ErrLimited] parks it too. Outside a worker, call Do again later
// with the same label.
func (e Effect[In, Out]) Do(ctx context.Context, label string, in In) (Out, error) {
	var out Out
	if err := e.check(); err != nil {
		return out, semel.Permanent(err)
	}
	run, err := journal.Enter(ctx)
	if err != nil {
		return out, err
	}
	if err := text.CheckName("the label of effect "+e.Name, label); err != nil {
		return out, semel.Permanent(err)
	}
	encoded, loss := encode(in)
	if encoded == nil {
		return out, semel.Permanent(fmt.Errorf("semel: input of effect %s: %w", e.Name, loss))
	}
	unfit := cmp.Or(e.unfit(), e.unlisted(run))
	if loss != nil {
		unfit = fmt.Errorf("its input: %w", loss)
	}
	b := &binding[In, Out]{Effect: e, live: &in, encoded: encoded}
	err = run.Do(ctx, journal.Request{
		Spec: b.spec(), Label: label, Input: encoded, Unfit: unfit, Reencode: b.reencode,
		Mismatch: func(r *journal.Effect) error {
			return &InputError{Effect: e.Name, Label: r.Label, Input: r.Input, Output: r.Output, differing: canon.Differences(r.Input, b.encoded, e.Fields...)}
		},
		Read: func(output []byte) (err error) {
			out, err = loadOutput[Out](output)
			return err
		},
	})
	return out, err
}
