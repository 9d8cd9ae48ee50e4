package eino_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/schema"

	"github.com/semel/semel/eino"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/semeltest"
	"github.com/semel/semel/tasks"
)

func TestProgressHasTheCallsAndTheText(t *testing.T) {
	r := newRig(t)
	huge := `{"n":1,"pad":"` + strings.Repeat("x", 70<<10) + `"}`
	r.startAgent(r.agent("model", eino.Config{Progress: true}, []tool.BaseTool{r.tool("mail", nil)}, []string{`mail {"n":1}`}, []string{"mail " + huge}))
	r.finish(map[string]int{"model": 3, "mail": 2})
	want := []eino.Event{{Tool: "mail", Arguments: `{"n":1}`}, {Tool: "mail"}, {Text: "mail done; mail done"}}
	if got := semeltest.Progress[eino.Event](r.Env, "k", "model"); !slices.Equal(got, want) {
		t.Errorf("the progress is %.200v, want %v", got, want)
	}
}

// halting is a model whose first stream breaks off once a reader has seen it begin.
type halting struct{ script }

func (h halting) Stream(ctx context.Context, _ []*schema.Message, _ ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	client, err := tasks.New(tasks.Config{Pool: h.rig.Pool})
	reader, writer := schema.Pipe[*schema.Message](3)
	go func() {
		defer writer.Close()
		if h.rig.count("streams") > 1 {
			writer.Send(schema.AssistantMessage("Caf\xc3", nil), nil)
			writer.Send(schema.AssistantMessage("\xa9"+strings.Repeat("<", 9000), nil), nil)
			return
		}
		writer.Send(schema.AssistantMessage("Tea", nil), nil)
		for event, err := range client.Follow(ctx, "k", "") {
			if err != nil || event.Kind == tasks.EventProgress {
				break
			}
		}
		writer.Send(nil, errors.New("the connection broke"))
	}()
	return reader, err
}

func TestTextIsShownAsItStreamsAndThatOfABrokenStreamIsTakenBack(t *testing.T) {
	r := newRig(t)
	r.stream = true
	agent, err := adk.NewChatModelAgent(t.Context(), &adk.ChatModelAgentConfig{
		Name: "waiter", Description: "waiter", Model: halting{script{rig: r}},
		Handlers: []adk.ChatModelAgentMiddleware{eino.New(eino.Config{Progress: true})},
	})
	testenv.Must(t, err)
	r.startAgent(agent)
	answer, shown := r.finish(map[string]int{"streams": 2}), ""
	events := semeltest.Progress[eino.Event](r.Env, "k", "waiter")
	for _, event := range events {
		shown += event.Text
	}
	if shown != answer || len(events) != 3 || !strings.HasPrefix(shown, "Café<") {
		t.Errorf("%d events show %.20q, and the agent said %.20q", len(events), shown, answer)
	}
}
