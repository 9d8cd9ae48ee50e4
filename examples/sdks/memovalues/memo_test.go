package memovalues_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/aws/smithy-go/middleware"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/responses"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/semeltest"
)

const (
	arguments  = `{"cents":500}`
	quoted     = `"{\"cents\":500}"`
	response   = `{"id":"resp_1","object":"response","output":[{"type":"function_call","call_id":"c1","name":"refund","arguments":` + quoted + `}]}`
	completion = `{"id":"chat_1","choices":[{"message":{"role":"assistant","tool_calls":[
		{"id":"c1","type":"function","function":{"name":"refund","arguments":` + quoted + `}}]}}]}`
	message = `{"id":"msg_1","type":"message","role":"assistant","content":[{"type":"text","text":"At once."},
		{"type":"tool_use","id":"c1","name":"refund","input":` + arguments + `}]}`
)

// check stores an answer as the SDK's type, which must keep the tool's arguments or be
// refused with advice. It then follows that advice.
func check[T any](ctx context.Context, t *testing.T, body string, argumentsOf func(*T) string) {
	parse := func(data []byte) *T {
		answer := new(T)
		if err := json.Unmarshal(data, answer); err != nil {
			t.Fatal(err)
		}
		return answer
	}
	answer, err := effect.Memo(ctx, t.Name(), func(context.Context) (*T, error) { return parse([]byte(body)), nil })
	switch {
	case err == nil && argumentsOf(answer) != arguments:
		t.Errorf("the arguments came back as %s, with no error", argumentsOf(answer))
	case err != nil && !strings.Contains(err.Error(), "json.RawMessage"):
		t.Errorf("the error does not say what to store: %v", err)
	default:
		t.Logf("as the SDK's type, the error is: %v", err)
	}

	raw, err := effect.Memo(ctx, t.Name()+" raw", func(context.Context) (json.RawMessage, error) { return json.RawMessage(body), nil })
	if err != nil {
		t.Fatal(err)
	}
	if got := argumentsOf(parse(raw)); got != arguments {
		t.Errorf("from the raw JSON, the arguments are %s", got)
	}
}

func TestAnAnswerComesBackOrIsRefused(t *testing.T) {
	env := semeltest.New(t)
	ledger, err := effect.NewLedger(effect.Config{Name: "agent", Pool: env.Pool})
	if err != nil {
		t.Fatal(err)
	}
	ctx := ledger.Context(semel.WithKey(t.Context(), "k"))
	t.Run("OpenAI response", func(t *testing.T) {
		check(ctx, t, response, func(r *responses.Response) string { return r.Output[0].AsFunctionCall().Arguments })
	})
	t.Run("OpenAI chat completion", func(t *testing.T) {
		check(ctx, t, completion, func(c *openai.ChatCompletion) string {
			return c.Choices[0].Message.ToolCalls[0].AsFunction().Function.Arguments
		})
	})
	t.Run("AWS output", func(t *testing.T) {
		type output struct {
			MessageID      string
			ResultMetadata middleware.Metadata
		}
		sent := output{MessageID: "m1"}
		sent.ResultMetadata.Set("request id", "r1")
		got, err := effect.Memo(ctx, t.Name(), func(context.Context) (output, error) { return sent, nil })
		if err != nil || got.MessageID != "m1" {
			t.Errorf("got %+v, %v", got, err)
		}
	})
	t.Run("Anthropic message", func(t *testing.T) {
		check(ctx, t, message, func(m *anthropic.Message) string { return string(m.Content[1].AsToolUse().Input) })
	})
}
