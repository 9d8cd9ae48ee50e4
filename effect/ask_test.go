package effect_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/semeltest"
)

func TestAskFindsAnAnswerByItsQuestionOrElseByItsPlace(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	// The second run swaps two questions, and changes the last.
	questions := [][]string{{"a", "b", "same", "same again", "at noon"}, {"b", "a", "same", "same again", "at night"}}
	var (
		made atomic.Int32
		runs []map[string][2]string
	)
	env.Worker("asker", func(cfg consumer.Config) (*consumer.Worker, error) {
		w, err := consumer.New(cfg)
		if err != nil {
			return nil, err
		}
		consumer.HandleLong(w, "tasks.ask", func(ctx context.Context, _ *consumer.LongTask[string]) (string, error) {
			got := map[string][2]string{}
			for _, question := range questions[min(len(runs), 1)] {
				answer, label, err := effect.Ask(ctx, effect.Limit{}, "model", []byte(question), func(context.Context) (string, error) {
					made.Add(1)
					return fmt.Sprintf("%.4s", question), nil
				})
				if err != nil {
					return "", err
				}
				if question == "at night" {
					question = "at noon"
				}
				got[question] = [2]string{answer, label}
			}
			runs = append(runs, got)
			return await.Signal[string](ctx, "go", 0)
		})
		return w, nil
	})
	env.Submit("tasks.ask", "k", "")
	env.Run()
	env.Signal("k", "go", "on")
	env.Run()

	if len(runs) != 2 || !maps.Equal(runs[0], runs[1]) || made.Load() != 5 {
		t.Fatalf("%d answers were made, and the runs got %q; parked: %v", made.Load(), runs, env.Parked())
	}
	var labels []string
	for _, got := range runs[0] {
		labels = append(labels, got[1])
	}
	if slices.Sort(labels); len(slices.Compact(labels)) != 5 {
		t.Errorf("two answers share a label: %q", runs[0])
	}
}
