package telemetry_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
)

func TestAWaitingTaskIsInNoGaugeOfParkedOnes(t *testing.T) {
	r := newRig(t)
	consumer.HandleLong(r.worker, "tasks.nap", func(ctx context.Context, _ *consumer.LongTask[string]) (string, error) {
		return "", await.Sleep(ctx, "nap", time.Hour)
	})
	r.run()
	r.submit(t.Context(), "tasks.nap", "k1", "")
	r.metric("semel.waiting", attrs{"semel.consumer": "agent"}, exactly(1))
	for _, p := range r.collect() {
		if strings.HasPrefix(p.name, "semel.parked") {
			t.Errorf("the task shows in %v", p)
		}
	}

	// As if it had slept for two days, and then failed once.
	r.Exec(`UPDATE semel.journal_waits SET ended_at = now(); UPDATE semel.task_pending
		SET created_at = now() - interval '2 days', state = 'retrying', reason = 'failed', due_at = now() + interval '1 hour', waits = NULL`)
	r.metric("semel.parked.age", attrs{"semel.state": "retrying"}, func(age float64) bool { return age < 3600 })
}
