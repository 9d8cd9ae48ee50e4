// Package probe names the steps of the protocol, so that a test can stop a
// worker at any of them. The observer travels in the context given to Run;
// without one, a step costs one context lookup.
package probe

import (
	"context"

	"github.com/semel/semel"
)

// Step is a point between two actions of the protocol.
type Step string

// The steps, in the order in which a task meets them.
const (
	AfterClaim    Step = "after claim"
	BeforeMemo    Step = "before memo is stored"
	AfterMemo     Step = "after memo is stored"
	BeforeIntent  Step = "before effect's intent"
	BeforeCall    Step = "before effect's call"
	AfterCall     Step = "after effect's call"
	AfterOutcome  Step = "after effect's outcome is stored"
	BeforeSend    Step = "before message or child is sent"
	AfterSend     Step = "after message or child is sent"
	BeforeWait    Step = "before wait is opened"
	AfterWait     Step = "after wait is looked at"
	BeforePark    Step = "before waiting task is parked"
	AfterPark     Step = "after waiting task is parked"
	BeforeCommit  Step = "before commit"
	AfterCommit   Step = "after commit"
	BeforeAck     Step = "before ack"
	BeforePublish Step = "before publish"
	AfterPublish  Step = "after publish"
)

// Event is one task or outgoing message reaching one step.
type Event struct {
	Step     Step
	Identity semel.Identity
	// Name is the subject, or the name of the memo or effect.
	Name string
	// Label is the effect's label.
	Label string
}

type observerKey struct{}

// With returns a context under which observe is called at every step, on the
// goroutine that takes it.
func With(ctx context.Context, observe func(Event)) context.Context {
	return context.WithValue(ctx, observerKey{}, observe)
}

// At reports an event to the observer in ctx, if there is one.
func At(ctx context.Context, event Event) {
	if observe, ok := ctx.Value(observerKey{}).(func(Event)); ok {
		observe(event)
	}
}
