package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

const (
	ticketSubject  = "tasks.tickets.open"
	supportSubject = "tasks.support.case"
	billingSubject = "tasks.billing.case"

	maxSteps = 8
)

// Ticket is a customer's complaint about some orders.
type Ticket struct {
	Cases []Case `json:"cases"`
}

// Case is one order's way from agent to agent.
type Case struct {
	Customer string `json:"customer"`
	Order    string `json:"order"`
	Cents    int64  `json:"cents"`
	// Legacy orders reach billing over a bridge that knows nothing of keys.
	Legacy   bool   `json:"legacy,omitempty"`
	Note     string `json:"note,omitempty"`
	RefundID string `json:"refund_id,omitempty"`
}

// orchestrate fans a ticket out. Each case is a new operation, with a key
// derived from the ticket's and the name.
func orchestrate(_ context.Context, _ pgx.Tx, task *consumer.Task[Ticket]) (keys []string, _ error) {
	for _, c := range task.Data.Cases {
		keys = append(keys, task.Emit("case-"+c.Order, supportSubject, c))
	}
	narrate("orchestrator", task.Key, "opens %d cases", len(keys))
	return keys, nil
}

// A tool returns a result for the model, or "" to end the agent's turn.
type tool func(ctx context.Context, task *consumer.LongTask[Case], text string) (string, error)

// agent lets a model call tools.
type agent struct {
	name  string
	model Model
	tools map[string]tool
}

func (a agent) handle(ctx context.Context, task *consumer.LongTask[Case]) (results []string, _ error) {
	for step := range maxSteps {
		// A retry gets the first answer back, and so takes the same path.
		call, err := effect.Memo(ctx, fmt.Sprint("step-", step), func(ctx context.Context) (ToolCall, error) {
			return a.model.Next(ctx, Prompt{Agent: a.name, Case: task.Data, Results: results})
		})
		if err != nil {
			return nil, err
		}
		use, ok := a.tools[call.Tool]
		if !ok {
			results = append(results, "there is no tool "+call.Tool)
			continue
		}
		narrate(a.name, task.Key, "%s(%q)", call.Tool, call.Text)
		result, err := use(ctx, task, call.Text)
		if errors.Is(err, effect.ErrHeld) {
			narrate(a.name, task.Key, "is HELD for a person: %v", err)
		}
		if err != nil || result == "" {
			return results, err
		}
		results = append(results, result)
	}
	return nil, semel.Permanent(fmt.Errorf("the model did not finish in %d steps", maxSteps))
}

func supportAgent(model Model, outside *services, js jetstream.JetStream) agent {
	return agent{"support", model, map[string]tool{
		"ask_billing": handOff("ask", billingSubject),
		"old_bridge":  oldBridge(js),
		"email": func(ctx context.Context, task *consumer.LongTask[Case], text string) (string, error) {
			c := task.Data
			_, err := outside.email.Do(ctx, c.Order, Email{To: c.Customer, Order: c.Order, Body: text})
			return "sent", err
		},
		"close": func(ctx context.Context, task *consumer.LongTask[Case], _ string) (string, error) {
			tx, err := task.Tx(ctx)
			if err == nil {
				_, err = tx.Exec(ctx, `INSERT INTO closed_cases VALUES ($1, $2)`, task.Data.Order, task.Data.RefundID)
			}
			return "", err
		},
	}}
}

func billingAgent(model Model, outside *services) agent {
	return agent{"billing", model, map[string]tool{
		"refund": func(ctx context.Context, task *consumer.LongTask[Case], text string) (_ string, err error) {
			c := &task.Data
			// The label is the order, so a model that asks again gets the same refund.
			c.RefundID, err = outside.refund.Do(ctx, c.Order, Refund{Order: c.Order, Cents: c.Cents, Reason: text})
			return "refunded as " + c.RefundID, err
		},
		"hand_back": handOff("back", supportSubject),
	}}
}

// handOff keeps the key and changes the hop, so support -> billing -> support is
// one operation and no duplicate. The message is sent only if the task commits.
func handOff(name, subject string) tool {
	return func(_ context.Context, task *consumer.LongTask[Case], text string) (string, error) {
		c := task.Data
		c.Note = text
		task.Handoff(name, subject, c)
		return "", nil
	}
}

// oldBridge is a handoff done wrong: it sends at once, under a key of its own.
// It then fails the first attempt, so billing gets one case under two keys, and
// only the look-alike guard stands before a second refund.
func oldBridge(js jetstream.JetStream) tool {
	return func(ctx context.Context, task *consumer.LongTask[Case], text string) (string, error) {
		c := task.Data
		c.Note = text
		err := consumer.Submit(ctx, js, billingSubject, semel.NewKey(), c)
		if err == nil && task.Attempt == 1 {
			err = errors.New("staged failure after the bridge has sent")
		}
		return "", err
	}
}

func narrate(agent, key, format string, args ...any) {
	fmt.Printf("%-12s key %-8.8s  %s\n", agent, key, fmt.Sprintf(format, args...))
}
