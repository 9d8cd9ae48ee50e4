package main

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/components/tool/utils"
	"github.com/cloudwego/eino/compose"

	"github.com/semel/semel/eino"
)

// Message is the arguments of write_note and send_mail.
type Message struct {
	Invoice int    `json:"invoice"`
	Text    string `json:"text"`
}

// Charge is the arguments of charge_card.
type Charge struct {
	Invoice int    `json:"invoice"`
	Cents   int    `json:"cents"`
	Text    string `json:"text"`
}

func isSmall(arguments string) bool {
	var charge Charge
	return json.Unmarshal([]byte(arguments), &charge) == nil && charge.Cents <= 50_000
}

// declared is all that Semel is told about the tools.
var declared = map[string]eino.Tool{
	"write_note": {Kind: eino.Transact},
	// The mailer has no key and no lookup, so a crash in mid-call holds the task for a person.
	"send_mail": {Timeout: 3 * time.Second, DidNothing: func(err error) bool { return errors.Is(err, errSpam) }},
	"charge_card": {
		Timeout: 3 * time.Second, KeyWindow: 24 * time.Hour,
		Approval: &eino.Approval{Subject: approvalSubject, Timeout: 72 * time.Hour, Unless: isSmall},
	},
}

func newAgent(ctx context.Context, chat model.BaseChatModel, outside providers) (adk.Agent, error) {
	note, noteErr := utils.InferTool("write_note", "Adds a note to an invoice, for the staff to see at once.",
		func(ctx context.Context, in Message) (string, error) {
			db, err := open(ctx, eino.Tx(ctx))
			if err != nil {
				return "", err
			}
			return "noted", db.Create(&Note{InvoiceID: in.Invoice, Text: in.Text}).Error
		})
	mail, mailErr := utils.InferTool("send_mail", "Mails the customer.",
		func(ctx context.Context, in Message) (string, error) { return "sent", outside.mail(ctx, in) })
	charge, chargeErr := utils.InferTool("charge_card", "Charges the customer's card.",
		func(ctx context.Context, in Charge) (string, error) {
			return "charged", outside.charge(ctx, eino.Reference(ctx), in)
		})
	if err := errors.Join(noteErr, mailErr, chargeErr); err != nil {
		return nil, err
	}
	return adk.NewChatModelAgent(ctx, &adk.ChatModelAgentConfig{
		Name:        "collector",
		Instruction: "Note the invoice, tell the customer, and charge their card. Then answer paid or unpaid.",
		Model:       chat,
		ToolsConfig: adk.ToolsConfig{ToolsNodeConfig: compose.ToolsNodeConfig{Tools: []tool.BaseTool{note, mail, charge}}},
		Handlers:    []adk.ChatModelAgentMiddleware{eino.New(eino.Config{Tools: declared})},
	})
}

// ask runs the agent, and returns its last words.
func ask(ctx context.Context, agent adk.Agent, query string) (answer string, err error) {
	events := adk.NewRunner(ctx, adk.RunnerConfig{Agent: agent}).Query(ctx, query)
	for event, more := events.Next(); more; event, more = events.Next() {
		if event.Err != nil {
			return "", event.Err
		}
		answer = event.Output.MessageOutput.Message.Content
	}
	return answer, nil
}
