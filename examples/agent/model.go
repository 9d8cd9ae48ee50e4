package main

import (
	"context"
	"fmt"
	"math/rand/v2"
)

// Model chooses an agent's next step. Put a real one's client behind it.
type Model interface {
	Next(ctx context.Context, prompt Prompt) (ToolCall, error)
}

// Prompt is all that the model is shown.
type Prompt struct {
	Agent string
	Case  Case
	// Results has what the tools have answered so far.
	Results []string
}

// ToolCall is the model's answer: a tool, and what to tell it.
type ToolCall struct {
	Tool string `json:"tool"`
	Text string `json:"text"`
}

// standIn is a script, not a model. Like a model, it words its answer
// differently on each call.
type standIn struct{}

func (standIn) Next(_ context.Context, p Prompt) (ToolCall, error) {
	say := func(tool string, wordings ...string) (ToolCall, error) {
		return ToolCall{tool, fmt.Sprintf(wordings[rand.IntN(len(wordings))], p.Case.Order)}, nil
	}
	switch {
	case p.Agent == "billing" && len(p.Results) == 0:
		return say("refund", "%s arrived damaged", "goodwill for %s", "the customer returned %s", "%s was not as described")
	case p.Agent == "billing":
		return say("hand_back", "%s is refunded, over to you", "done with %s", "please tell the customer about %s")
	case p.Case.RefundID == "" && p.Case.Legacy:
		return say("old_bridge", "%s is in the old system, please refund it", "refund the old order %s")
	case p.Case.RefundID == "":
		return say("ask_billing", "please refund %s", "%s needs a refund", "can you return the money for %s?")
	case len(p.Results) == 0:
		return say("email", "We have refunded %s.", "Your money for %s is on its way.", "Sorry about %s. It is refunded.")
	}
	return say("close", "%s is settled", "nothing more to do for %s")
}
