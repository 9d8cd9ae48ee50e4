//go:build slow || deployment

package semeltest_test

import (
	"context"
	"testing"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/progress"
	"github.com/semel/semel/semeltest"
)

func TestDrillFindsProgressThatAReplayLeavesOut(t *testing.T) {
	t.Parallel()
	r := &recorder{T: t}
	semeltest.Drill(r, func(env *semeltest.Env) func() error {
		agent(env, "chat", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
			return effect.Memo(ctx, "reply", func(context.Context) (string, error) { return "hello", progress.Write(ctx, "text", "hello") })
		})
		env.Submit("tasks.chat", "k", 0)
		return func() error { return nil }
	})
	r.want("with a crash before commit (tasks.chat): a reader ends with other progress", "with a rerun after each step: a reader ends")
	if r.has("after claim") || r.has("after commit") {
		t.Errorf("a round with no replay has failed: %q", r.failures)
	}
}
