package eino_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/components/tool/utils"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/eino"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/semeltest"
)

func TestMain(m *testing.M) { testenv.MainForSemeltest(m) }

// rig runs an agent in a task, and counts what really happens.
type rig struct {
	*semeltest.Env
	t      *testing.T
	stream bool

	mu     sync.Mutex
	counts map[string]int
	// answers has the agent's last words in each run that got to them.
	answers []string
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	return &rig{Env: semeltest.New(t), t: t, counts: map[string]int{}}
}

func (r *rig) count(what string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts[what]++
	return r.counts[what]
}

type args struct {
	N int `json:"n"`
}

// tool returns one that is counted, and then does what do says.
func (r *rig) tool(name string, do func(ctx context.Context, nth int) error) tool.BaseTool {
	return utils.NewTool(&schema.ToolInfo{Name: name}, func(ctx context.Context, _ args) (string, error) {
		if nth := r.count(name); do != nil {
			return name + " done", do(ctx, nth)
		}
		return name + " done", nil
	})
}

// script is a model. Each turn lists calls such as `mail {"n":1}`. After the last, it says what the tools gave.
type script struct {
	rig   *rig
	name  string
	turns [][]string
}

type signature []byte

func init() { schema.RegisterName[signature]("test_signature") }

func (s script) Generate(_ context.Context, input []*schema.Message, _ ...model.Option) (*schema.Message, error) {
	s.rig.count(s.name)
	turn, results := 0, []string{}
	for _, message := range input {
		if message.Role == schema.Assistant {
			if _, kept := message.Extra["signature"].(signature); !kept {
				s.rig.t.Errorf("the model's own extra has come back as %T", message.Extra["signature"])
			}
			turn++
		}
		if message.Role == schema.Tool {
			text := message.Content
			for _, part := range message.UserInputMultiContent {
				text += part.Text
			}
			results = append(results, text)
		}
	}
	reply := &schema.Message{Role: schema.Assistant, Extra: map[string]any{"signature": signature{0xff}}}
	if turn >= len(s.turns) {
		reply.Content = strings.Join(results, "; ")
		return reply, nil
	}
	for i, call := range s.turns[turn] {
		name, arguments, _ := strings.Cut(call, " ")
		reply.ToolCalls = append(reply.ToolCalls, schema.ToolCall{Index: &i, ID: fmt.Sprint("call-", i), Function: schema.FunctionCall{Name: name, Arguments: arguments}})
	}
	return reply, nil
}

// Stream breaks off the first time.
func (s script) Stream(ctx context.Context, input []*schema.Message, _ ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	reader, writer := schema.Pipe[*schema.Message](2)
	defer writer.Close()
	writer.Send(&schema.Message{Role: schema.Assistant}, nil)
	if s.rig.count("streams") == 1 {
		writer.Send(nil, fmt.Errorf("read the response: %w", io.EOF))
	} else {
		writer.Send(s.Generate(ctx, input))
	}
	return reader, nil
}

func (r *rig) agent(name string, cfg eino.Config, tools []tool.BaseTool, turns ...[]string) adk.Agent {
	agent, err := adk.NewChatModelAgent(r.t.Context(), &adk.ChatModelAgentConfig{
		Name: name, Description: name, Model: script{r, name, turns}, Exit: adk.ExitTool{},
		ToolsConfig: adk.ToolsConfig{ToolsNodeConfig: compose.ToolsNodeConfig{Tools: tools}},
		Handlers:    []adk.ChatModelAgentMiddleware{eino.New(cfg)},
	})
	testenv.Must(r.t, err)
	return agent
}

func (r *rig) query(ctx context.Context, agent adk.Agent, query string) (answer string, err error) {
	events := adk.NewRunner(ctx, adk.RunnerConfig{Agent: agent, EnableStreaming: r.stream}).Query(ctx, query)
	for event, more := events.Next(); more; event, more = events.Next() {
		if event.Err != nil {
			return "", event.Err
		}
		message, _, err := adk.GetMessage(event)
		if err != nil {
			return "", err
		}
		answer = message.Content
	}
	return answer, nil
}

// start runs a task whose handler sleeps at its end, so that finish has all of it replayed.
func (r *rig) start(work func(ctx context.Context) (string, error)) {
	r.Worker("agents", func(cfg consumer.Config) (*consumer.Worker, error) {
		w, err := consumer.New(cfg)
		if err != nil {
			return nil, err
		}
		consumer.HandleLong(w, "tasks.run", func(ctx context.Context, _ *consumer.LongTask[string]) (string, error) {
			answer, err := work(ctx)
			if err != nil {
				return "", err
			}
			r.mu.Lock()
			r.answers = append(r.answers, answer)
			r.mu.Unlock()
			return answer, await.Sleep(ctx, "rest", time.Hour)
		})
		return w, nil
	})
	r.Submit("tasks.run", "k", "")
	r.Run()
}

// startAgent has the time in its prompt, as many do.
func (r *rig) startAgent(agent adk.Agent) {
	r.start(func(ctx context.Context) (string, error) { return r.query(ctx, agent, time.Now().String()) })
}

func (r *rig) finish(want map[string]int) (answer string) {
	r.t.Helper()
	r.Advance(time.Hour)
	r.Run()
	if parked := r.Parked(); len(parked) > 0 || len(r.answers) < 2 || len(slices.Compact(slices.Clone(r.answers))) != 1 {
		r.t.Fatalf("the runs answered %q; parked: %v", r.answers, parked)
	}
	r.wantCounts(want)
	return r.answers[0]
}

func (r *rig) wantCounts(want map[string]int) {
	r.t.Helper()
	if !maps.Equal(r.counts, want) {
		r.t.Errorf("the calls were %v, want %v", r.counts, want)
	}
}

func (r *rig) wantParked(state, text string) {
	r.t.Helper()
	if parked := r.Parked(); len(parked) != 1 || parked[0].State != state || !strings.Contains(parked[0].Error, text) {
		r.t.Errorf("parked: %v; want one that is %s, with %q", parked, state, text)
	}
}

func TestEveryFormOfToolRunsOnceAndAStreamThatBreaksIsAskedAgain(t *testing.T) {
	r := newRig(t)
	r.stream = true
	parts := func(name string) *schema.ToolResult {
		r.count(name)
		return &schema.ToolResult{Parts: []schema.ToolOutputPart{{Type: schema.ToolPartTypeText, Text: name}}}
	}
	tools := []tool.BaseTool{
		r.tool("plain", nil),
		utils.NewStreamTool(&schema.ToolInfo{Name: "streamed"}, func(context.Context, args) (*schema.StreamReader[string], error) {
			r.count("streamed")
			return schema.StreamReaderFromArray([]string{"cut ", "\xc3"}), nil
		}),
		utils.NewEnhancedTool(&schema.ToolInfo{Name: "rich"}, func(context.Context, args) (*schema.ToolResult, error) { return parts("rich"), nil }),
		utils.NewEnhancedStreamTool(&schema.ToolInfo{Name: "both"}, func(context.Context, args) (*schema.StreamReader[*schema.ToolResult], error) {
			return schema.StreamReaderFromArray([]*schema.ToolResult{parts("both")}), nil
		}),
	}
	r.startAgent(r.agent("model", eino.Config{}, tools, []string{"plain {}", "plain {}", "streamed {}", "rich {}", "both {}"}, []string{"plain {}"}))
	answer := r.finish(map[string]int{"model": 3, "streams": 4, "plain": 3, "streamed": 1, "rich": 1, "both": 1})
	if want := "plain done; plain done; cut \uFFFD; rich; both; plain done"; answer != want {
		t.Errorf("the model saw %q, want %q", answer, want)
	}
}

func TestFailuresReachTheModelAndAreReplayed(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE TABLE notes (n int)`)
	errBusy := errors.New("busy")
	tools := []tool.BaseTool{
		r.tool("search", func(context.Context, int) error { return errors.New("no index") }),
		r.tool("mail", func(context.Context, int) error { return errBusy }),
		r.tool("charge", func(context.Context, int) error { return semel.Permanent(errors.New("declined")) }),
		r.tool("note", func(ctx context.Context, nth int) error {
			if _, err := eino.Tx(ctx).Exec(ctx, `INSERT INTO notes VALUES ($1)`, nth); err != nil || nth > 1 {
				return err
			}
			return errors.New("too long")
		}),
	}
	cfg := eino.Config{Tools: map[string]eino.Tool{
		"search": {Kind: eino.ReadOnly}, "note": {Kind: eino.Transact},
		"mail": {DidNothing: func(err error) bool { return errors.Is(err, errBusy) }},
	}}
	r.startAgent(r.agent("model", cfg, tools, []string{"search {}", "mail {}", "charge {}", "note {}", `mail {"n":`}, []string{"note {}", "note {}"}))
	answer := r.finish(map[string]int{"model": 3, "search": 1, "mail": 1, "charge": 1, "note": 3})
	for _, want := range []string{"no index", "busy", "declined", "too long", "unmarshal", "note done; note done"} {
		if !strings.Contains(answer, want) {
			t.Errorf("the model did not see %q in %q", want, answer)
		}
	}
	if sum := r.Count(`SELECT sum(n) FROM notes`); sum != 2+3 {
		t.Errorf("the notes add up to %d", sum)
	}
}

func TestAnUnknownOutcomeIsSettledOrHeldAndNeverShown(t *testing.T) {
	r := newRig(t)
	lost := func(ctx context.Context, nth int) error {
		if nth > 1 {
			return nil
		}
		return errors.New("the connection was lost")
	}
	var references sync.Map
	keyed := func(ctx context.Context, nth int) error {
		if _, seen := references.LoadOrStore(eino.Reference(ctx), true); !seen && eino.Reference(ctx) != "" {
			r.count("references")
		}
		return lost(ctx, nth)
	}
	cfg := eino.Config{Tools: map[string]eino.Tool{
		"charge": {KeyWindow: time.Hour},
		"book": {Lookup: func(context.Context, string, string) (string, effect.Status, error) {
			return "found", effect.Done, nil
		}},
	}}
	tools := []tool.BaseTool{r.tool("charge", keyed), r.tool("book", lost), r.tool("mail", lost)}
	agent := r.agent("model", cfg, tools, []string{"charge {}"}, []string{"book {}"}, []string{"mail {}"}, []string{`mail {"n":2}`})
	r.startAgent(agent)
	r.wantParked("held", "mail")
	r.wantCounts(map[string]int{"model": 3, "charge": 2, "references": 1, "book": 1, "mail": 1})
}

func TestEachCallHasItsOwnApprovalAlsoInParallelSubAgents(t *testing.T) {
	r := newRig(t)
	cfg := eino.Config{Tools: map[string]eino.Tool{"pay": {Approval: &eino.Approval{
		Subject: "events.approve", Timeout: time.Minute, Unless: func(arguments string) bool { return arguments == "{}" },
	}}}}
	payer := func() adk.Agent {
		return r.agent("payer", cfg, []tool.BaseTool{r.tool("pay", nil)}, []string{"pay {}"}, []string{`pay {"n":900}`})
	}
	delegate := utils.NewTool(&schema.ToolInfo{Name: "delegate"}, func(ctx context.Context, _ args) (string, error) {
		return r.query(ctx, payer(), "pay")
	})
	r.startAgent(r.agent("boss", eino.Config{Tools: map[string]eino.Tool{"delegate": {Kind: eino.SubAgent}}},
		[]tool.BaseTool{adk.NewAgentTool(t.Context(), payer()), delegate}, []string{`payer {"request":"pay"}`, "delegate {}", "delegate {}"}))

	requests := semeltest.Emitted[eino.Request](r.Env, "events.approve")
	if len(requests) != 3 || string(requests[0].Arguments) != `{"n":900}` {
		t.Fatalf("the requests are %s; parked: %v", requests, r.Parked())
	}
	r.wantCounts(map[string]int{"boss": 1, "payer": 6, "pay": 3})
	r.Signal(requests[0].Key, requests[0].Signal, eino.Verdict{Approved: true})
	r.Run()
	r.wantCounts(map[string]int{"boss": 1, "payer": 7, "pay": 4})
	r.Signal(requests[1].Key, requests[1].Signal, eino.Verdict{Reason: "Too much."})
	r.Advance(time.Minute)
	r.Run()
	answer := r.finish(map[string]int{"boss": 2, "payer": 9, "pay": 4})
	if !strings.Contains(answer, "Too much.") || !strings.Contains(answer, "in time") {
		t.Errorf("the models saw %q", answer)
	}
}

func TestOneAgentServesATaskManyTimesAndAtOnce(t *testing.T) {
	r := newRig(t)
	cfg := eino.Config{Tools: map[string]eino.Tool{"search": {Kind: eino.ReadOnly}}}
	agent := func() adk.Agent {
		return r.agent("model", cfg, []tool.BaseTool{r.tool("search", nil), r.tool("mail", nil)},
			[]string{"search {}"}, []string{"mail {}"}, []string{`exit {"final_result":"bye"}`})
	}
	branch := func(query string) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := r.query(ctx, agent(), query)
			return err
		}
	}
	r.start(func(ctx context.Context) (string, error) {
		if err := await.Parallel(ctx, branch("a"), branch("b")); err != nil {
			return "", err
		}
		return r.query(ctx, agent(), "a")
	})
	if answer := r.finish(map[string]int{"model": 9, "search": 3, "mail": 3}); answer != "bye" {
		t.Errorf("the answer is %q", answer)
	}
}

func TestASubAgentWithoutTheHandlerIsOneEffect(t *testing.T) {
	r := newRig(t)
	bare, err := adk.NewChatModelAgent(t.Context(), &adk.ChatModelAgentConfig{
		Name: "bare", Description: "bare", Model: script{r, "bare", [][]string{{"mail {}"}}},
		ToolsConfig: adk.ToolsConfig{ToolsNodeConfig: compose.ToolsNodeConfig{Tools: []tool.BaseTool{r.tool("mail", nil)}}},
	})
	testenv.Must(t, err)
	r.startAgent(r.agent("boss", eino.Config{}, []tool.BaseTool{adk.NewAgentTool(t.Context(), bare)}, []string{`bare {"request":"go"}`}))
	r.finish(map[string]int{"boss": 2, "bare": 2, "mail": 1})
}

func TestAnApprovalUnderAWrongNameIsRefused(t *testing.T) {
	r := newRig(t)
	cfg := eino.Config{Tools: map[string]eino.Tool{"payy": {Approval: &eino.Approval{}}}}
	r.startAgent(r.agent("model", cfg, []tool.BaseTool{r.tool("pay", nil)}, []string{"pay {}"}))
	r.wantParked("dead", "no such tool")
	r.wantCounts(map[string]int{})
}

func TestAnAliasDoesNotGetRoundAnApproval(t *testing.T) {
	r := newRig(t)
	agent, err := adk.NewChatModelAgent(t.Context(), &adk.ChatModelAgentConfig{
		Name: "model", Model: script{r, "model", [][]string{{"send_money {}"}}},
		ToolsConfig: adk.ToolsConfig{ToolsNodeConfig: compose.ToolsNodeConfig{
			Tools: []tool.BaseTool{r.tool("pay", nil)}, ToolAliases: map[string]compose.ToolAliasConfig{"pay": {NameAliases: []string{"send_money"}}},
		}},
		Handlers: []adk.ChatModelAgentMiddleware{eino.New(eino.Config{Tools: map[string]eino.Tool{"pay": {Approval: &eino.Approval{}}}})},
	})
	testenv.Must(t, err)
	r.startAgent(agent)
	r.finish(map[string]int{"model": 2})
}

func TestAToolThatInterruptsIsToldWhatToUse(t *testing.T) {
	r := newRig(t)
	confirm := r.tool("confirm", func(ctx context.Context, _ int) error { return tool.Interrupt(ctx, "sure?") })
	r.startAgent(r.agent("model", eino.Config{}, []tool.BaseTool{confirm}, []string{"confirm {}"}))
	r.wantParked("dead", "declare an Approval")
}

func TestARerunFollowsATransfer(t *testing.T) {
	r := newRig(t)
	mailer := r.agent("mailer", eino.Config{}, []tool.BaseTool{r.tool("mail", nil)}, []string{"mail {}"})
	desk := r.agent("desk", eino.Config{}, nil, []string{`transfer_to_agent {"agent_name":"mailer"}`})
	both, err := adk.SetSubAgents(t.Context(), desk, []adk.Agent{mailer})
	testenv.Must(t, err)
	r.startAgent(both)
	r.finish(map[string]int{"desk": 1, "mailer": 2, "mail": 1})
}
