package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/schema"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/eino"
)

const providerTables = `
CREATE TABLE IF NOT EXISTS mails (invoice_id int, text text);
CREATE TABLE IF NOT EXISTS charges (invoice_id int, cents int, idempotency_key text UNIQUE);`

// providers stands in for a mailer and a bank. Each acts at once, outside any task's
// transaction, and answers after a delay.
type providers struct {
	pool  *pgxpool.Pool
	delay time.Duration
}

var errSpam = errors.New("not sent: it looks like spam")

func (p providers) mail(ctx context.Context, m Message) error {
	if strings.Contains(m.Text, "!!!") {
		return errSpam
	}
	return p.act(ctx, `INSERT INTO mails VALUES ($1, $2)`, m.Invoice, m.Text)
}

func (p providers) charge(ctx context.Context, idempotencyKey string, c Charge) error {
	return p.act(ctx, `INSERT INTO charges VALUES ($1, $2, $3) ON CONFLICT DO NOTHING`, c.Invoice, c.Cents, idempotencyKey)
}

func (p providers) act(ctx context.Context, sql string, args ...any) error {
	_, err := p.pool.Exec(ctx, sql, args...)
	time.Sleep(p.delay)
	return err
}

// scriptedModel stands in for a model. It never uses the same words twice, and when a tool
// fails it calls it again in others, unless a person has decided.
type scriptedModel struct{ replies atomic.Int64 }

func (m *scriptedModel) Generate(_ context.Context, chat []*schema.Message, _ ...model.Option) (*schema.Message, error) {
	var invoice Invoice
	results := map[string]string{}
	for _, message := range chat {
		switch message.Role {
		case schema.User:
			if err := json.Unmarshal([]byte(message.Content), &invoice); err != nil {
				return nil, err
			}
		case schema.Tool:
			results[message.ToolName] = message.Content
		}
	}
	n := m.replies.Add(1)
	text := fmt.Sprintf("Invoice %d is overdue (wording %d)", invoice.ID, n)
	if len(results) == 0 && invoice.ID%3 == 0 {
		text += "!!!"
	}
	var calls []schema.ToolCall
	callUnlessDone := func(name string, arguments any) {
		if result, called := results[name]; !called || strings.HasPrefix(result, eino.Failed) {
			encoded, _ := json.Marshal(arguments)
			calls = append(calls, schema.ToolCall{ID: fmt.Sprint(name, n), Function: schema.FunctionCall{Name: name, Arguments: string(encoded)}})
		}
	}
	callUnlessDone("write_note", Message{invoice.ID, text})
	callUnlessDone("send_mail", Message{invoice.ID, text})
	switch charged := results["charge_card"]; {
	case len(calls) > 0:
	case strings.Contains(charged, "a person refused"), strings.Contains(charged, "nobody approved"):
		return schema.AssistantMessage("unpaid", nil), nil
	case charged == "charged":
		return schema.AssistantMessage("paid", nil), nil
	default:
		callUnlessDone("charge_card", Charge{invoice.ID, invoice.Cents, text})
	}
	return schema.AssistantMessage("", calls), nil
}

func (m *scriptedModel) Stream(ctx context.Context, chat []*schema.Message, _ ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	reply, err := m.Generate(ctx, chat)
	return schema.StreamReaderFromArray([]*schema.Message{reply}), err
}
