package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"
)

// model is a script in the place of a language model. Like a real one it does not
// answer the same way twice: each process gives its own number.
type model struct {
	pace    time.Duration
	stallAt string
}

// stream gives its answer to emit, word by word, and then returns it whole.
func (m model) stream(ctx context.Context, question string, emit func(words string) error) (string, error) {
	answer := fmt.Sprintf("This is worker %d, and I heard you say: %.200s\n"+
		"Reload the page or kill me while I speak, and you will lose nothing. Say bye when you have had enough.", os.Getpid(), question)
	if isGoodbye(question) {
		answer = "Goodbye. I am committing our conversation now."
	}
	for word := range strings.SplitAfterSeq(answer, " ") {
		ready := time.After(m.pace)
		if m.stallAt != "" && strings.TrimSpace(word) == m.stallAt {
			ready = nil
		}
		select {
		case <-ready:
		case <-ctx.Done():
			return "", ctx.Err()
		}
		if err := emit(word); err != nil {
			return "", err
		}
	}
	return answer, nil
}

func isGoodbye(text string) bool { return strings.EqualFold(strings.Trim(text, " .!"), "bye") }
