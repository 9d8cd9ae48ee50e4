package eino

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/effect"
)

// Kind says what a tool does, and so what a rerun does with it.
type Kind int

const (
	// Effect changes something outside. It is never repeated blind. An error that is not
	// marked as in [effect.Effect], or by [Tool.DidNothing], leaves its outcome unknown.
	Effect Kind = iota
	// ReadOnly changes nothing. Its result is stored, and it may run again until it is.
	ReadOnly
	// Transact writes only in the transaction that [Tx] gives it, which commits with its result.
	Transact
	// SubAgent only runs agents that have [New] among their own handlers. Its errors end the
	// run, since a model that asked again would have the sub-agent repeat its calls.
	SubAgent
	// Inline runs in every run, as the handler's own code does. It is for a tool that takes
	// steps of its own, or that only changes the agent's state.
	Inline
)

// Tool declares one tool. The fields from KeyWindow on are for an [Effect], and mean what those
// of [effect.Effect] do.
type Tool struct {
	Kind Kind
	// Approval, if set, makes a call wait for a person.
	Approval *Approval
	// Limit, if set, bounds the calls of an [Effect] or a [ReadOnly] tool.
	Limit effect.Limit

	// KeyWindow is for a tool that sends [Reference] to its provider as an idempotency key.
	KeyWindow time.Duration
	// Lookup returns what the tool would have, for a call that is done.
	Lookup func(ctx context.Context, reference, arguments string) (string, effect.Status, error)
	// DidNothing tells the errors after which nothing has changed, for a tool that does not mark them.
	DidNothing      func(err error) bool
	AssumeDone      bool
	Timeout, Settle time.Duration
}

func (t Tool) check(exists bool) error {
	isForEffect := t.KeyWindow != 0 || t.Lookup != nil || t.DidNothing != nil || t.AssumeDone || t.Timeout != 0 || t.Settle != 0
	switch {
	case !exists && (t.Approval != nil || t.Kind == Transact): // Under its real name it would go ahead without.
		return errors.New("the agent has no such tool; mend the name, or put eino.New after the handler that adds it")
	case t.Kind < Effect || t.Kind > Inline:
		return errors.New("its Kind is unknown")
	case t.Kind != Effect && isForEffect:
		return errors.New("only an Effect has KeyWindow, Lookup, DidNothing, AssumeDone, Timeout and Settle")
	case t.Kind > ReadOnly && t.Limit != effect.Limit{}:
		return errors.New("only an Effect or a ReadOnly tool has a Limit")
	}
	return nil
}

type (
	referenceKey struct{}
	txKey        struct{}
)

// Reference returns, inside an [Effect], the UUID of its call, which is the same on every
// attempt. Elsewhere it returns "".
func Reference(ctx context.Context) string {
	reference, _ := ctx.Value(referenceKey{}).(string)
	return reference
}

// Tx returns, inside a tool of the kind [Transact], its transaction. Elsewhere it returns nil.
func Tx(ctx context.Context) pgx.Tx {
	tx, _ := ctx.Value(txKey{}).(pgx.Tx)
	return tx
}
