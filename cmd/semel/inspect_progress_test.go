package main

import (
	"context"
	"testing"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/progress"
)

func TestInspectShowsProgress(t *testing.T) {
	o := newOpShell(t)
	w, err := consumer.New(o.Config("chat"))
	testenv.Must(t, err)
	consumer.HandleLong(w, "tasks.chat.talk", func(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
		return 0, progress.Write(ctx, "reply", "one\ntwo\x1b[2J")
	})
	o.Run(t.Context(), w)
	_, err = consumer.SubmitAndWait[int](t.Context(), o.JS, "tasks.chat.talk", "k", 0)
	testenv.Must(t, err)
	o.says(o.semel(0, "inspect", "k"), "Progress in reply (1 event)\n  one\n  two\\x1b[2J")
}
