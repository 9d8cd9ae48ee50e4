package main

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"

	"github.com/semel/semel"
)

// chatMessage is as much of OpenAI's format as the script needs.
type chatMessage struct {
	Role      string     `json:"role"`
	Content   string     `json:"content"`
	ToolCalls []toolCall `json:"tool_calls,omitempty"`
}

type toolCall struct {
	ID       string            `json:"id"`
	Type     string            `json:"type"`
	Function map[string]string `json:"function"`
}

// standIn is a script, not a model. Like a model, it words each answer anew, and
// gives each call a new id.
func standIn(w http.ResponseWriter, r *http.Request) {
	var chat struct{ Messages []chatMessage }
	var c Case
	if json.NewDecoder(r.Body).Decode(&chat) != nil || len(chat.Messages) < 2 || json.Unmarshal([]byte(chat.Messages[1].Content), &c) != nil {
		http.Error(w, "the script expects instructions and then a case", http.StatusBadRequest)
		return
	}
	var results []string
	for _, message := range chat.Messages {
		if message.Role == "tool" {
			results = append(results, message.Content)
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(map[string][]map[string]chatMessage{"choices": {{"message": nextLine(c, results)}}})
}

func nextLine(c Case, results []string) chatMessage {
	say := func(wordings ...string) string { return fmt.Sprintf(wordings[rand.IntN(len(wordings))], c.Order) }
	var order Order
	switch {
	case len(results) == 0:
		return calling("find_order", Order{Order: c.Order})
	case json.Unmarshal([]byte(results[0]), &order) != nil:
		return chatMessage{Role: "assistant", Content: say("%s does not exist.")}
	case len(results) == 1:
		return calling("refund", Refund{c.Order, order.Cents, say("%s arrived damaged", "goodwill for %s", "%s was returned", "%s was not as described")})
	case len(results) == 2 && strings.Contains(results[1], "refunded"):
		return calling("email", Email{c.Customer, c.Order, say("We have refunded %s.", "Your money for %s is on its way.", "Sorry about %s. It is refunded.")})
	case len(results) == 2:
		return calling("email", Email{c.Customer, c.Order, say("We cannot refund %s.", "Sorry, %s cannot be refunded.")})
	}
	return chatMessage{Role: "assistant", Content: say("%s is settled.", "There is nothing more to do for %s.")}
}

func calling[T any](tool string, input T) chatMessage {
	arguments, _ := json.Marshal(input) // Strings and numbers always encode.
	call := toolCall{ID: "call_" + semel.NewKey(), Type: "function", Function: map[string]string{"name": tool, "arguments": string(arguments)}}
	return chatMessage{Role: "assistant", ToolCalls: []toolCall{call}}
}
