package main

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestRedriveFromAStepShowsWhatStands(t *testing.T) {
	o := newOpShell(t)
	var mended atomic.Bool
	charge := effect.Effect[string, int]{Name: "charge", Call: func(context.Context, string, string) (int, error) { return 1, nil }}
	w, err := consumer.New(o.Config("trips"))
	if err != nil {
		t.Fatal(err)
	}
	consumer.HandleLong(w, "tasks.trips.book", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
		_, _ = effect.Memo(ctx, "weather", func(context.Context) (int, error) { return 0, errors.New("fog\x1b[2J") })
		plan, _ := effect.Memo(ctx, "plan", func(context.Context) (string, error) {
			return map[bool]string{false: "train", true: "bus"}[mended.Load()], nil
		})
		if _, err := charge.Do(ctx, plan, plan); err != nil || plan == "bus" {
			return plan, err
		}
		return "", semel.Permanent(errors.New("no train runs"))
	})
	o.Run(t.Context(), w)
	if err := consumer.Submit(t.Context(), o.JS, "tasks.trips.book", "trip-4", 1); err != nil {
		t.Fatal(err)
	}
	testenv.Eventually(t, "the task to die", func() bool { return o.Count(`SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`) == 1 })

	timeline := o.semel(0, "inspect", "trip-4")
	if o.says(timeline, "TOOK", "left the queue", "a try of memo weather failed", "fog"); strings.Contains(timeline, "\x1b") {
		t.Errorf("an error's escape has reached the terminal: %q", timeline)
	}
	o.says(o.semel(exitUsage, "redrive", "--key", "trip-4", "--from", ""), "empty")
	o.says(o.semel(exitAttention, "redrive", "--key", "trip-4", "--from", "plot"), "only: memo weather, memo plan, effect charge (train)")
	mended.Store(true)
	_, preview := o.typed("y\n", 0, "redrive", "--key", "trip-4", "--from", "plan")
	o.says(preview, "trip-4, from memo plan:\n  forgotten  memo plan\n  stands     effect charge (train)\n")
	testenv.Eventually(t, "the task to end", func() bool { return o.Count(`SELECT count(*) FROM semel.task_keys WHERE result = '"bus"'`) == 1 })
}
