package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"
	"time"
	"unicode/utf8"
)

// Action is something that an operator can do.
type Action string

// The actions.
const (
	Redrive       Action = "redrive"        // run a parked task again, with fresh attempts
	Discard       Action = "discard"        // give a task up, and undo nothing
	Abandon       Action = "abandon"        // give a task up, and have the worker undo its effects
	ResolveDone   Action = "resolve-done"   // an unknown effect, or an undo, happened
	ResolveAbsent Action = "resolve-absent" // it did not happen, so it may be called again once its Settle is over
	Approve       Action = "approve"        // a look-alike is meant, so call it
	Reject        Action = "reject"         // a look-alike is a repeat, so never call it
	Acknowledge   Action = "acknowledge"    // a call of a cancelled task stands, and has been dealt with
	Retry         Action = "retry"          // try a stuck message now
	Drop          Action = "drop"           // never send a stuck message
	Republish     Action = "republish"      // send again a message that the broker has lost
)

// Kind is what the action works on. It is empty for an unknown action.
func (a Action) Kind() Kind {
	switch a {
	case Redrive, Discard, Abandon:
		return KindTask
	case ResolveDone, ResolveAbsent, Approve, Reject, Acknowledge:
		return KindEffect
	case Retry, Drop, Republish:
		return KindMessage
	}
	return ""
}

// Request is an action on all that a filter selects.
type Request struct {
	Action Action
	// Filter must select something, unless All is set.
	Filter Filter
	All    bool
	// DryRun reports what would be done, and changes nothing.
	DryRun bool
	// Preview is the result of a dry run of this request. The action then takes only the
	// records that the dry run would apply to, and skips any that have changed since.
	Preview *Result
	// Actor is who acts, for the audit. It is required, except in a dry run.
	Actor string
	// Note is why, for the audit. A rejected look-alike's handler sees it too.
	Note string
	// Output is what the handler gets for [ResolveDone], as JSON. It must fit the effect's
	// output type, and may be left out only if that holds nothing or takes any JSON.
	Output []byte
	// Spread makes the tasks of a [Redrive] due evenly over this time.
	Spread time.Duration
	// From makes a [Redrive] forget each task's memos and failures from this step on. The
	// calls, transactions and messages from there on stand, and need not be reached again.
	// It is a step's name, an effect's "name (label)", or either after its kind, as in "memo plan".
	// A task is skipped unless that names one of its steps, or if it has taken a signal since.
	From string
	// Progress, if set, is called after each batch.
	Progress func(done, total int)

	// outputToCome is set for the dry run of a form that asks for the output.
	outputToCome bool
}

// Result is what an action did, or in a dry run would do.
type Result struct {
	Action Action `json:"action"`
	DryRun bool   `json:"dry_run"`
	// At is when the targets were selected, by Postgres's clock.
	At      time.Time `json:"at"`
	Applied int       `json:"applied"`
	Skipped int       `json:"skipped"`
	Targets []Target  `json:"targets"`
}

// Target is one record that an action selected.
type Target struct {
	Ref      string `json:"ref"`
	Consumer string `json:"consumer"`
	Scope    string `json:"scope"`
	Key      string `json:"key"`
	// What is its subject, or an effect's name and label.
	What   string `json:"what"`
	State  string `json:"state"`
	Reason string `json:"reason"`
	// Skipped says why it was left alone. It is empty if the action applied.
	Skipped string `json:"skipped,omitempty"`
	// Rewind is set if the request has a From, and the action applied.
	Rewind *Rewind `json:"rewind,omitempty" db:"-"`
	// Expects describes the output that [ResolveDone] needs, if it needs one.
	Expects string `json:"expects,omitempty" db:"-"`
	// EffectiveAt is set if [ResolveAbsent] takes effect only then, since the call may yet land.
	EffectiveAt time.Time `json:"effective_at,omitzero" db:"-"`
}

// Do carries out a request. A target that it cannot act on is skipped, and is
// no error. After an error the result, if not nil, tells how far it got.
//
// Running a held task again can repeat what it did outside, so [Redrive] skips
// one unless the filter names Refs, a Key or a Reason. No action selects a
// waiting task unless the filter names Refs, a Key, a Root or that state.
//
// To ask a person first, do a dry run, and give its result as [Request.Preview].
func (a *Admin) Do(ctx context.Context, request Request) (*Result, error) {
	if err := request.check(); err != nil {
		return nil, err
	}
	request.Filter = a.filterMeant(ctx, request.Filter)
	if request.Preview != nil {
		request.Filter = request.Preview.bind(request.Filter)
	}
	switch {
	case request.Action == Republish:
		return a.republish(ctx, request)
	case request.Action.Kind() == KindTask:
		return a.onTasks(request).run(ctx)
	case request.Action.Kind() == KindEffect:
		return a.onEffects(request).run(ctx)
	default:
		return a.onOutbox(request).run(ctx)
	}
}

// bind narrows the filter of a dry run to what that would apply to. Of the filter it keeps
// only what leads to sent messages through their index.
func (r *Result) bind(f Filter) Filter {
	bound := Filter{Since: f.Since}
	for _, t := range r.Targets {
		if t.Skipped == "" {
			bound.Refs = append(bound.Refs, t.Ref)
		}
	}
	return bound
}

func (r *Request) check() error {
	switch {
	case r.Action.Kind() == "":
		return invalid("there is no action %q", r.Action)
	case r.Preview != nil && (!r.Preview.DryRun || r.Preview.Action != r.Action):
		return invalid("the preview is not that of a dry run of %s", r.Action)
	case r.Filter.empty() && !r.All && r.Preview == nil:
		return invalid("%s needs refs or a filter, or to be told to take all", r.Action)
	case strings.TrimSpace(r.Actor) == "" && !r.DryRun:
		return invalid("%s needs an actor, for the audit", r.Action)
	case r.Spread < 0, r.Spread > 0 && r.Action != Redrive:
		return invalid("only a redrive can be spread, and over a time that is not negative")
	case r.From != "" && r.Action != Redrive:
		return invalid("only a redrive can start from a step")
	case len(r.Output) > 0 && r.Action != ResolveDone:
		return invalid("only an effect that is resolved as done has an output")
	case len(r.Output) > 0 && (!json.Valid(r.Output) || !utf8.Valid(r.Output)):
		return invalid("the output is not JSON; a string needs its quotes")
	}
	return cmp.Or(checkText("actor", r.Actor), checkText("note", r.Note), checkText("step", r.From))
}
