// Package eino makes an agent of github.com/cloudwego/eino safe to run again. Add [New] to
// the agent's handlers, as the last, and run the agent with the context of a long handler.
//
// A model's replies are then stored, and each tool is an effect unless [Config.Tools] says
// otherwise. Return the error of the agent's events: that is how Semel stops a run.
package eino

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

// Config says what Semel cannot see of an agent. The zero value is safe.
type Config struct {
	// Tools declares tools by their names. One that is left out is an [Effect] with no
	// lookup and no key, so a call whose outcome is unknown holds the task.
	Tools map[string]Tool
	// ModelLimit, if set, bounds the calls of the model over all processes.
	ModelLimit effect.Limit
	// Progress writes the model's text and its tool calls as progress, in a stream of [Event] that has
	// the agent's name. The text comes as it streams if the runner has EnableStreaming.
	Progress bool
}

// New returns an entry for adk.ChatModelAgentConfig.Handlers. Any number of tasks may use it at once.
func New(cfg Config) adk.ChatModelAgentMiddleware {
	cfg.Tools = maps.Clone(cfg.Tools)
	return &handler{BaseChatModelAgentMiddleware: new(adk.BaseChatModelAgentMiddleware), cfg: cfg}
}

type handler struct {
	*adk.BaseChatModelAgentMiddleware
	cfg Config
}

// agentRun is one run of one agent. It travels in the context of its model and its tools.
type agentRun struct {
	// name is the agent's, and for a sub-agent also tells the call that it serves.
	name string

	mu sync.Mutex
	// kinds has each of the agent's tools, as it is taken if it is not declared.
	kinds map[string]Kind
	// reply is the label of the model's last reply, and calls is what that asked for.
	reply string
	calls []schema.ToolCall
	// begun counts the calls of that reply, since some models give several the same id.
	begun map[[3]string]int
}

type runKey struct{ *handler }

func (h *handler) runOf(ctx context.Context) *agentRun { return ctx.Value(runKey{h}).(*agentRun) }

func (h *handler) BeforeAgent(ctx context.Context, agent *adk.ChatModelAgentContext) (context.Context, *adk.ChatModelAgentContext, error) {
	run := &agentRun{name: "agent", kinds: map[string]Kind{}}
	for _, segment := range compose.GetCurrentAddress(ctx) {
		if segment.Type == adk.AddressSegmentAgent {
			run.name = segment.ID
		}
	}
	if outer, ok := ctx.Value(callKey{}).(*call); ok {
		outer.ranAgent.Store(true)
		run.name += " in " + outer.scope()
	}
	for _, t := range agent.Tools {
		info, err := t.Info(ctx)
		if err != nil {
			return ctx, nil, err
		}
		run.kinds[info.Name] = kindOf(t)
	}
	for _, name := range slices.Sorted(maps.Keys(h.cfg.Tools)) {
		_, exists := run.kinds[name]
		if err := h.cfg.Tools[name].check(exists); err != nil {
			return ctx, nil, semel.Permanent(fmt.Errorf("semel: tool %s of agent %s: %w", name, run.name, err))
		}
	}
	return context.WithValue(ctx, runKey{h}, run), agent, nil
}

// kindOf recognises Eino's own tools, for which it has no interface. Should their types
// change, they are taken for effects, which repeats nothing.
func kindOf(t tool.BaseTool) Kind {
	value := reflect.Indirect(reflect.ValueOf(t))
	if value.Type().PkgPath() != reflect.TypeFor[adk.ExitTool]().PkgPath() {
		return Effect
	}
	if name := value.Type().Name(); name == "ExitTool" || name == "transferToAgent" {
		return Inline
	}
	if handlers := fieldOf(fieldOf(value, "agent"), "handlers"); handlers.Kind() == reflect.Slice {
		for _, entry := range handlers.Seq2() {
			if entry.Elem().Type() == reflect.TypeFor[*handler]() {
				return SubAgent
			}
		}
	}
	return Effect
}

// fieldOf returns the zero Value if there is no such field.
func fieldOf(value reflect.Value, name string) reflect.Value {
	for value.Kind() == reflect.Interface || value.Kind() == reflect.Pointer {
		value = value.Elem()
	}
	if value.Kind() != reflect.Struct {
		return reflect.Value{}
	}
	return value.FieldByName(name)
}
