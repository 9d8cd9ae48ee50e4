package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/openai/openai-go/v3"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect/httpmemo"
	"github.com/semel/semel/mcptool"
)

const (
	instructions = "You are a shop's support agent. Look the order up, refund it in full, and tell the customer by email."
	maxTurns     = 8
	// approvalAbove is the most cents that a case may refund with no person's approval.
	approvalAbove = 10_000
)

// Case is a customer's complaint about one order.
type Case struct {
	Customer string `json:"customer"`
	Order    string `json:"order"`
}

// Verdict is the payload of the signal "approval".
type Verdict struct {
	Approved bool `json:"approved"`
}

// The shop runs each key once and keeps it for a week, so a call whose outcome is
// unknown can be sent again. With another server it would be held for a person.
var shopConfig = mcptool.Config{
	Name:    "shop",
	Effects: map[string]mcptool.Effect{"refund": deduplicated, "email": deduplicated},
}

var deduplicated = mcptool.Effect{KeyWindow: 24 * time.Hour, Timeout: 5 * time.Second}

type agent struct {
	client openai.Client
	model  string
	shop   *mcp.ClientSession
}

// handle is run again from the top after a crash or a wait. The model's answers
// and the tools' results then replay, so it takes the same path.
func (a agent) handle(ctx context.Context, task *consumer.LongTask[Case]) (summary string, _ error) {
	tools, err := mcptool.Open(ctx, a.shop, shopConfig)
	if err != nil {
		return "", err
	}
	complaint, err := json.Marshal(task.Data)
	if err != nil {
		return "", err
	}
	chat := openai.ChatCompletionNewParams{
		Model: a.model, Tools: describe(tools.List),
		Messages: []openai.ChatCompletionMessageParamUnion{openai.SystemMessage(instructions), openai.UserMessage(string(complaint))},
	}
	budget := &budget{key: task.Key}
	for turn := range maxTurns {
		reply, err := a.client.Chat.Completions.New(httpmemo.Name(ctx, fmt.Sprint("turn-", turn)), chat)
		if err != nil {
			return "", err
		}
		if len(reply.Choices) == 0 {
			return "", semel.Permanent(errors.New("the model gave no answer"))
		}
		message := reply.Choices[0].Message
		if len(message.ToolCalls) == 0 {
			return message.Content, closeCase(ctx, task, message.Content)
		}
		chat.Messages = append(chat.Messages, message.ToParam())
		for _, call := range message.ToolCalls {
			result, err := use(ctx, tools, budget, call.Function.Name, json.RawMessage(call.Function.Arguments))
			if err != nil {
				return "", err
			}
			fmt.Printf("%-12s %s -> %s\n", task.Key, call.Function.Name, result)
			chat.Messages = append(chat.Messages, openai.ToolMessage(result, call.ID))
		}
	}
	return "", semel.Permanent(fmt.Errorf("the model did not finish in %d turns", maxTurns))
}

// use returns what to tell the model.
func use(ctx context.Context, tools *mcptool.Tools, b *budget, tool string, arguments json.RawMessage) (string, error) {
	if tool == "refund" {
		if refusal, err := b.spend(ctx, arguments); refusal != "" || err != nil {
			return refusal, err
		}
	}
	result, err := tools.Call(ctx, tool, arguments)
	if err != nil {
		return "", err
	}
	var texts []string
	for _, content := range result.Content {
		if text, ok := content.(*mcp.TextContent); ok {
			texts = append(texts, text.Text)
		}
	}
	return strings.Join(texts, "\n"), nil
}

// budget counts a case's refunds together, so that a model cannot split a large one.
type budget struct {
	key   string
	cents int64
	asked bool
}

// spend returns why a refund may not be made, or "" if it may.
func (b *budget) spend(ctx context.Context, arguments json.RawMessage) (refusal string, _ error) {
	var refund Refund
	if json.Unmarshal(arguments, &refund) != nil || refund.Cents <= 0 {
		return "refused: cents must be a whole number above zero", nil
	}
	if refund.Cents <= approvalAbove-b.cents {
		b.cents += refund.Cents
		return "", nil
	}
	if b.asked {
		return "refused: a case can ask for approval only once", nil
	}
	b.asked = true
	verdict, err := await.Signal[Verdict](ctx, "approval", 72*time.Hour)
	switch {
	case errors.Is(err, await.ErrWaiting):
		fmt.Printf("%-12s waits to refund %d cents: semel signal %[1]s approval '{\"approved\":true}'\n", b.key, refund.Cents)
		return "", err
	case errors.Is(err, await.ErrTimeout), err == nil && !verdict.Approved:
		return "refused: a person has not approved it", nil
	}
	return "", err
}

func closeCase(ctx context.Context, task *consumer.LongTask[Case], summary string) error {
	tx, err := task.Tx(ctx)
	if err == nil {
		_, err = tx.Exec(ctx, `INSERT INTO closed_cases VALUES ($1, $2)`, task.Data.Order, summary)
	}
	return err
}

func describe(tools []*mcp.Tool) (described []openai.ChatCompletionToolUnionParam) {
	for _, tool := range tools {
		schema, _ := tool.InputSchema.(map[string]any)
		described = append(described, openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{
			Name: tool.Name, Description: openai.String(tool.Description), Parameters: schema,
		}))
	}
	return described
}
