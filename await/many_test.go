package await_test

import (
	"context"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func TestTaskWithAllItsStepsUsedWaitsForItsChildren(t *testing.T) {
	r := newRig(t)
	// These stand for all its steps but two.
	r.Exec(`INSERT INTO semel.journal_waits (id, task, consumer, scope, key, hop, kind, name, answers, winner, ended_at)
		SELECT gen_random_uuid(), $1, 'jobs', '', 'k', '', 'sleep', n, '{}', 'timer', now() FROM generate_series(3, $2::int) n`,
		schema.TaskID("jobs", semel.Identity{Key: "k"}).Arg(), journal.MaxSteps)
	release := make(chan struct{})
	r.parts(func(ctx context.Context, task *job) (int, error) {
		select {
		case <-release:
		case <-ctx.Done():
		}
		return task.Data + 1, ctx.Err()
	})
	r.run(r.worker(fanOut))
	r.submit("k", 2)
	r.waitPhase("k", tasks.Waiting)
	wantEqual(t, "steps", r.Count(`SELECT count(*) FROM semel.journal_waits WHERE task = (SELECT id FROM semel.task_pending WHERE key = 'k')`), journal.MaxSteps+1)
	close(release)
	r.wantResult("k", "3")
}

// parts runs a consumer for the children of fanOut.
func (r *rig) parts(handle func(context.Context, *job) (int, error)) {
	w, err := consumer.New(consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "parts", Logger: testenv.Logger(r.t)})
	must(r.t, err)
	consumer.HandleLong(w, "tasks.part", handle)
	r.run(w)
}
