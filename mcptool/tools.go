package mcptool

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/mcpmeta"
)

// Effect is a tool that writes. Its input is the call's arguments.
type Effect = effect.Effect[json.RawMessage, *mcp.CallToolResult]

// Config configures [Open]. Only Name is required.
type Config struct {
	// Name identifies the server. A tool's effect is called Name.tool, so a new
	// name forgets every call that was made.
	Name string
	// Effects has settings for tools that write, such as Timeout, Lookup, Fields
	// and LookAlike. Leave out Name, Call and Undo. A tool that is listed writes,
	// whatever its annotation says. Without a Lookup or a KeyWindow, a call whose
	// outcome is unknown is held for a person.
	Effects map[string]Effect
	// ReadOnly names tools that change nothing, but whose annotation does not say so.
	ReadOnly []string
	// KeyArguments names, for a tool, the argument that is its own idempotency
	// key. The effect's reference replaces whatever the model has put there.
	KeyArguments map[string]string
}

// Tools is a session's tools during one run of a handler. It is safe for
// concurrent use.
type Tools struct {
	// List is the tools as the task first saw them, to be shown to the model.
	List []*mcp.Tool

	cfg     Config
	session *mcp.ClientSession

	mu sync.Mutex
	// made counts this run's calls, by what makes them equal.
	made map[string]int
}

// Open returns the session's tools. Call it once in each run of a long handler.
// The session may serve many runs at a time.
func Open(ctx context.Context, session *mcp.ClientSession, cfg Config) (*Tools, error) {
	if err := text.CheckName("Config.Name", cfg.Name); err != nil {
		return nil, semel.Permanent(err)
	}
	// Every run asks, so that a dead session is often found before the model is asked.
	var offered []*mcp.Tool
	for tool, err := range session.Tools(ctx, nil) {
		if err != nil {
			return nil, semel.Definite(fmt.Errorf("semel: list the tools of %s: %w", cfg.Name, err))
		}
		offered = append(offered, tool)
	}
	// A tool that was an effect must not become a memo in a later run, where it would be called again.
	first, err := effect.Memo(ctx, cfg.Name+" tools", func(context.Context) (json.RawMessage, error) { return json.Marshal(offered) })
	if err != nil {
		return nil, err
	}
	t := &Tools{cfg: cfg, session: session, made: map[string]int{}}
	if err := json.Unmarshal(first, &t.List); err != nil {
		return nil, semel.Permanent(fmt.Errorf("semel: the stored tools of %s do not decode: %w", cfg.Name, err))
	}
	if err := t.checkConfig(); err != nil {
		return nil, semel.Permanent(err)
	}
	return t, nil
}

// checkConfig refuses a misspelt name, which would leave a tool without its guard, or make different calls equal.
func (t *Tools) checkConfig() error {
	named := slices.Clone(t.cfg.ReadOnly)
	for name := range t.cfg.KeyArguments {
		named = append(named, name)
	}
	for name, e := range t.cfg.Effects {
		if e.Name != "" || e.Call != nil || e.Undo != nil {
			return fmt.Errorf("semel: Config.Effects sets Name, Call or Undo for the tool %s; leave them out", name)
		}
		named = append(named, name)
	}
	for _, name := range named {
		if t.find(name) == nil {
			return fmt.Errorf("semel: the Config of %s names the tool %q, which the server does not have", t.cfg.Name, name)
		}
		schema, _ := json.Marshal(t.find(name).InputSchema) // It has just been decoded.
		for _, path := range append([]string{t.cfg.KeyArguments[name]}, t.cfg.Effects[name].Fields...) {
			if path != "" && mcpmeta.Lacks(schema, path) {
				return fmt.Errorf("semel: the Config of %s names the argument %q, which is not in the input schema of the tool %q", t.cfg.Name, path, name)
			}
		}
	}
	return nil
}

func (t *Tools) find(name string) *mcp.Tool {
	if i := slices.IndexFunc(t.List, func(tool *mcp.Tool) bool { return tool.Name == name }); i >= 0 {
		return t.List[i]
	}
	return nil
}

// Call calls a tool, or replays what an earlier run of the task got. A tool that
// only reads is a memo. Any other is an [effect.Tool], and gets its reference as the key.
//
// A call is known by its tool, its arguments, and how many equal calls this run
// has made before it. So calls may run in parallel, and the ids that a model
// gives them do not matter. Memoise the model, so that a rerun makes the same calls.
//
// All that the model should see is in the result, including its own mistakes and
// the server's refusals. An error is for the handler to return.
func (t *Tools) Call(ctx context.Context, name string, arguments json.RawMessage) (*mcp.CallToolResult, error) {
	tool := t.find(name)
	if tool == nil {
		return failed(fmt.Sprintf("There is no tool called %q.", name)), nil
	}
	if mcpmeta.IsNull(arguments) {
		arguments = json.RawMessage("{}")
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(arguments, &members) != nil {
		return failed("The call was not run, because its arguments are not a JSON object."), nil
	}
	keyArgument := t.cfg.KeyArguments[name]
	if keyArgument != "" {
		delete(members, keyArgument)
		arguments, _ = json.Marshal(members) // Its members have just been parsed.
	}
	e := t.cfg.Effects[name]
	e.Name = t.cfg.Name + "." + name
	label := t.nextLabel(ctx, mcpmeta.Fingerprint(name, arguments, e.Fields...))

	if t.reads(tool) {
		return effect.Memo(ctx, e.Name+" "+label, func(ctx context.Context) (*mcp.CallToolResult, error) {
			return t.send(ctx, &mcp.CallToolParams{Name: name, Arguments: members}, true)
		})
	}
	e.Call = func(ctx context.Context, reference string, recorded json.RawMessage) (*mcp.CallToolResult, error) {
		var members map[string]json.RawMessage
		if err := json.Unmarshal(recorded, &members); err != nil {
			return nil, semel.Definite(err)
		}
		if keyArgument != "" {
			members[keyArgument] = json.RawMessage(`"` + reference + `"`)
		}
		return t.send(ctx, &mcp.CallToolParams{Name: name, Arguments: members, Meta: mcp.Meta{mcpmeta.Key: reference}}, false)
	}
	return effect.Tool(journal.WithFormerLabel(ctx, label), e, arguments)
}

func (t *Tools) reads(tool *mcp.Tool) bool {
	if _, listed := t.cfg.Effects[tool.Name]; listed || t.cfg.KeyArguments[tool.Name] != "" {
		return false
	}
	return slices.Contains(t.cfg.ReadOnly, tool.Name) || tool.Annotations != nil && tool.Annotations.ReadOnlyHint
}

// nextLabel names the memo of a read. Schema version 2 gave a write this label too, so it cannot change.
func (t *Tools) nextLabel(ctx context.Context, fingerprint []byte) string {
	call := digest.Hex("semel/tool-label/v1", semel.FromContext(ctx).Hop, string(fingerprint))[:24]
	t.mu.Lock()
	defer t.mu.Unlock()
	t.made[call]++
	return fmt.Sprintf("%s-%d", call, t.made[call])
}

// send turns a server's error into a result, so that it is recorded. Otherwise a
// rerun would repeat a call that the model had seen fail, and had made anew.
func (t *Tools) send(ctx context.Context, params *mcp.CallToolParams, reads bool) (*mcp.CallToolResult, error) {
	var x exchange
	result, err := t.session.CallTool(x.watch(ctx), params)
	var outcome request.Outcome
	var refusal *jsonrpc.Error
	if err != nil {
		outcome, refusal = x.judge(ctx, t.session, err)
	} else {
		problem, _ := result.Meta[mcpmeta.Problem].(string)
		reply := request.ToolReply{Responded: true, NeedsInput: result.NeedsInput(), Problem: request.Code(problem)}
		outcome, err = reply.Outcome(), errors.New(reply.String())
	}
	const needsInput = "The call was not run, because the tool needs input that this client cannot give."
	switch {
	case result != nil && result.NeedsInput(), refusal != nil && refusal.Code == mcp.CodeURLElicitationRequired:
		return failed(needsInput), nil
	case refusal != nil && (outcome == request.Done || reads && outcome == request.Unknown && !request.LostRequest(refusal.Code)):
		return failed(cmp.Or(refusal.Message, "The server refused the call.")), nil
	case outcome == request.Done:
		return result, nil
	case outcome == request.NotRun || reads:
		return nil, semel.Definite(err)
	}
	return nil, semel.Unknown(err)
}

func failed(why string) *mcp.CallToolResult {
	return &mcp.CallToolResult{IsError: true, Content: []mcp.Content{&mcp.TextContent{Text: why}}}
}
