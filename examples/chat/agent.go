package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/progress"
)

const (
	maxTurns = 100
	// idleLimit is how long a conversation waits for its visitor.
	idleLimit = time.Hour
)

// Said is a message of the mailbox "chat".
type Said struct {
	Text string `json:"text"`
}

// Line is what one side says in a turn. In the stream "chat" it is a piece of that.
type Line struct {
	Who  string `json:"who"`
	Text string `json:"text"`
}

type agent struct{ model model }

// converse is run from the top for each message, and after a crash. Progress that it
// writes again is not sent again.
func (a agent) converse(ctx context.Context, task *consumer.LongTask[struct{}]) ([]Line, error) {
	var lines []Line
	for turn := range maxTurns {
		said, err := await.Next[Said](ctx, "chat", idleLimit)
		if errors.Is(err, await.ErrTimeout) {
			break
		}
		if err != nil {
			return nil, err
		}
		// A text column cannot hold a NUL.
		question := Line{"you", fmt.Sprintf("%.1000s", strings.ReplaceAll(said.Text, "\x00", ""))}
		if err := progress.Write(ctx, "chat", question); err != nil {
			return nil, err
		}
		answer, err := a.answer(ctx, turn, question.Text)
		if err != nil {
			return nil, err
		}
		lines = append(lines, question, Line{"agent", answer})
		if isGoodbye(question.Text) {
			break
		}
	}
	return lines, record(ctx, task, lines)
}

// answer keeps the model's words once it has finished. If the worker dies before that, the
// next one asks again, and readers are told to take back the words that differ.
func (a agent) answer(ctx context.Context, turn int, question string) (string, error) {
	return effect.Memo(ctx, fmt.Sprint("answer ", turn), func(ctx context.Context) (string, error) {
		return a.model.stream(ctx, question, func(words string) error { return progress.Write(ctx, "chat", Line{"agent", words}) })
	})
}

func record(ctx context.Context, task *consumer.LongTask[struct{}], lines []Line) error {
	tx, err := task.Tx(ctx)
	if err != nil {
		return err
	}
	for place, line := range lines {
		_, err := tx.Exec(ctx, `INSERT INTO chat_lines (visitor, chat, place, who, text) VALUES ($1, $2, $3, $4, $5)`,
			task.Scope, task.Key, place, line.Who, line.Text)
		if err != nil {
			return err
		}
	}
	return nil
}
