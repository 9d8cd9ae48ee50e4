package eino

import (
	"context"
	"errors"
	"strings"
	"unicode/utf8"

	"github.com/cloudwego/eino/schema"

	"github.com/semel/semel/progress"
)

// Event is what [Config.Progress] writes: a piece of the model's Text, or its call of a Tool.
type Event struct {
	Text string `json:"text,omitempty"`
	Tool string `json:"tool,omitempty"`
	// Arguments are as the model wrote them. They are left out if the event has no room for them.
	Arguments string `json:"arguments,omitempty"`
}

// mostText fits in an event even if JSON escapes every byte.
const mostText = 8 << 10

// narrator writes one reply as progress. A nil one writes nothing.
type narrator struct {
	stream string
	// unsaid is the start of a character that a chunk has cut.
	unsaid string
}

func (n *narrator) say(ctx context.Context, chunk *schema.Message) error {
	if n == nil || chunk == nil {
		return nil
	}
	n.unsaid += textOf(chunk)
	for {
		end := wholeCharacters(n.unsaid[:min(len(n.unsaid), mostText)])
		if end == 0 {
			return nil
		}
		text := strings.ToValidUTF8(n.unsaid[:end], "\uFFFD")
		n.unsaid = n.unsaid[end:]
		if err := unlessFull(progress.Write(ctx, n.stream, Event{Text: text})); err != nil {
			return err
		}
	}
}

func textOf(message *schema.Message) string {
	if message.Content != "" {
		return message.Content
	}
	var text strings.Builder
	for _, part := range message.AssistantGenMultiContent {
		if part.Type == schema.ChatMessagePartTypeText {
			text.WriteString(part.Text)
		}
	}
	return text.String()
}

// wholeCharacters is the length of s without a last character that is incomplete.
func wholeCharacters(s string) int {
	for at := max(len(s)-utf8.UTFMax+1, 0); at < len(s); at++ {
		if !utf8.FullRuneInString(s[at:]) {
			return at
		}
	}
	return len(s)
}

func (n *narrator) announce(ctx context.Context, calls []schema.ToolCall) error {
	if n == nil {
		return nil
	}
	for _, call := range calls {
		err := progress.Write(ctx, n.stream, Event{Tool: call.Function.Name, Arguments: call.Function.Arguments})
		if errors.Is(err, progress.ErrFull) {
			err = progress.Write(ctx, n.stream, Event{Tool: call.Function.Name})
		}
		if err := unlessFull(err); err != nil {
			return err
		}
	}
	return nil
}

// unlessFull lets an agent go on that has more to show than a task may.
func unlessFull(err error) error {
	if errors.Is(err, progress.ErrFull) {
		return nil
	}
	return err
}
