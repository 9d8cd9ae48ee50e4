package eino

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"
	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/effect"
)

// Failed begins the result that a model gets for a call that has failed.
const Failed = "The call failed: "

// call is one call of a tool.
type call struct {
	tool            Tool
	name, arguments string
	// isAlias is set if the model has used a name that is neither a tool's nor declared.
	isAlias bool
	input   input
	// step names its memo, transaction or approval. No other call of the task has it.
	step     string
	ranAgent atomic.Bool
}

type callKey struct{}

// input is what an effect is found by. It has nothing that a model makes up but the arguments.
type input struct {
	Agent     string          `json:"agent"`
	Arguments json.RawMessage `json:"arguments"`
	// Twin counts the equal calls before it in the same reply, which run beside it.
	Twin int `json:"twin,omitempty"`
}

// runError ends the agent's run, and is not shown to its model.
type runError struct{ error }

func (e runError) Unwrap() error { return e.error }

func (r *agentRun) beginTurn(reply string, calls []schema.ToolCall, offered *model.Options) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reply, r.calls, r.begun = reply, slices.Clone(calls), map[[3]string]int{}
	for _, info := range offered.Tools { // A later handler may have added some.
		if _, known := r.kinds[info.Name]; !known {
			r.kinds[info.Name] = Effect
		}
	}
}

func (h *handler) newCall(ctx context.Context, which *adk.ToolContext, arguments string) (*call, error) {
	r := h.runOf(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reply == "" {
		return nil, semel.Permanent(fmt.Errorf("semel: no stored reply has asked for tool %s; run the agent from its start, and not from a checkpoint", which.Name))
	}
	kind, exists := r.kinds[which.Name]
	tool, declared := h.cfg.Tools[which.Name]
	if tool.Kind == Effect && kind != Effect {
		tool.Kind = kind
	}
	same := [3]string{which.Name, which.CallID, arguments}
	before := r.begun[same]
	r.begun[same]++

	c := &call{tool: tool, name: which.Name, arguments: arguments, isAlias: !exists && !declared}
	c.step = c.name + "-" + hash(r.reply, which.CallID, arguments, strconv.Itoa(before))
	c.input = input{Agent: r.name, Arguments: json.RawMessage(arguments), Twin: r.twinsBefore(which.CallID) + before}
	if !json.Valid(c.input.Arguments) {
		c.input.Arguments, _ = json.Marshal(arguments) // Any string can be.
	}
	return c, nil
}

func (r *agentRun) twinsBefore(id string) (n int) {
	at := slices.IndexFunc(r.calls, func(c schema.ToolCall) bool { return c.ID == id })
	for _, earlier := range r.calls[:max(at, 0)] {
		if earlier.Function == r.calls[at].Function {
			n++
		}
	}
	return n
}

func hash(parts ...string) string { return semel.DeriveKey(parts...)[:16] }

// scope tells the steps of an agent inside this call from those inside others.
func (c *call) scope() string {
	if c.tool.Kind == SubAgent || c.tool.Kind == Inline {
		return hash(c.input.Agent, c.name, c.arguments, strconv.Itoa(c.input.Twin))
	}
	return hash(c.step) // Inside a step, Semel counts equal names afresh.
}

// run returns what the model is to see of a call, or an error that ends the run.
func (h *handler) run(ctx context.Context, which *adk.ToolContext, arguments string, invoke func(context.Context) (result, error)) (out result, _ error) {
	c, err := h.newCall(ctx, which, arguments)
	if err != nil {
		return out, err
	}
	// In a branch of its own, a call that waits lets those beside it go on.
	err = await.Parallel(context.WithValue(ctx, callKey{}, c), func(ctx context.Context) (err error) {
		if out, err = c.take(ctx, invoke); isForModel(err) {
			out, err = result{Text: Failed + err.Error()}, nil
		}
		return err
	})
	return out, err
}

func isForModel(err error) bool {
	_, endsRun := errors.AsType[runError](err)
	if endsRun || effect.MustReturn(err) || errors.Is(err, errInterrupt) {
		return false
	}
	if errors.Is(err, semel.ErrErased) || errors.Is(err, effect.ErrUndone) { // The call was made.
		return false
	}
	class, _ := semel.Classify(err)
	return class == semel.ClassDefinite || class == semel.ClassPermanent
}

var errInterrupt = errors.New("semel: a tool has interrupted its agent; declare an Approval for it, or wait with package await in an Inline tool")

// badArguments matches the errors with which Eino's tools turn arguments away before they run.
var badArguments = regexp.MustCompile(`^\[\w*Local\w*Func\] failed to unmarshal arguments`)

func (c *call) take(ctx context.Context, invoke func(context.Context) (result, error)) (result, error) {
	if c.isAlias { // It would get round what is declared under the tool's own name.
		return result{}, semel.Permanent(fmt.Errorf("%s is an alias; call the tool by its own name", c.name))
	}
	if err := c.approve(ctx); err != nil {
		return result{}, err
	}
	do := func(ctx context.Context) (result, error) {
		out, err := invoke(ctx)
		return out.valid(), c.mark(err)
	}
	switch c.tool.Kind {
	case ReadOnly:
		return effect.LimitedMemo(ctx, c.tool.Limit, c.step, do)
	case Transact:
		return effect.Transact(ctx, c.step, func(ctx context.Context, tx pgx.Tx) (result, error) {
			return do(context.WithValue(ctx, txKey{}, tx))
		})
	case SubAgent:
		return c.delegate(ctx, do)
	case Inline:
		return do(ctx)
	}
	return effect.Tool(ctx, c.asEffect(do), c.input)
}

// mark classes the errors that are known to have done nothing.
func (c *call) mark(err error) error {
	if class, _ := semel.Classify(err); err == nil || class != semel.Unclassified {
		return err
	}
	if _, interrupted := compose.IsInterruptRerunError(err); interrupted {
		return semel.Permanent(errInterrupt)
	}
	if badArguments.MatchString(err.Error()) || c.tool.DidNothing != nil && c.tool.DidNothing(err) {
		return semel.Definite(err)
	}
	return err
}

func (c *call) delegate(ctx context.Context, do func(context.Context) (result, error)) (result, error) {
	out, err := do(ctx)
	switch {
	case err != nil && !c.ranAgent.Load(): // Such as arguments that name no agent.
		return out, semel.Definite(err)
	case err != nil:
		return out, runError{err}
	case !c.ranAgent.Load():
		return out, runError{semel.Permanent(fmt.Errorf("semel: tool %s is declared a SubAgent, but ran no agent that has eino.New among its handlers", c.name))}
	}
	return out, nil
}

func (c *call) asEffect(do func(context.Context) (result, error)) effect.Effect[input, result] {
	t := c.tool
	e := effect.Effect[input, result]{
		Name: c.name, KeyWindow: t.KeyWindow, AssumeDone: t.AssumeDone, Timeout: t.Timeout, Settle: t.Settle, Limit: t.Limit,
		Call: func(ctx context.Context, reference string, _ input) (result, error) {
			return do(context.WithValue(ctx, referenceKey{}, reference))
		},
	}
	if t.Lookup != nil {
		e.Lookup = func(ctx context.Context, reference string, _ input) (result, effect.Status, error) {
			text, status, err := t.Lookup(ctx, reference, c.arguments)
			return result{Text: text}.valid(), status, err
		}
	}
	return e
}
