package journal

import (
	"context"
	"time"

	"github.com/semel/semel/internal/schema"
)

// failureOfAnother returns the failure of a shared call, if the task that met it has gone on.
// Tasks that share calls share that too, or the second would make the call whose
// fallback the first has made. While the first runs it may yet go on, so the second waits.
func (c *call) failureOfAnother(ctx context.Context, r *Effect) error {
	if r.Attempt == 0 || !c.run.isTask() {
		return nil
	}
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	records, callerRuns, err := failuresOfOthers(ctx, c.run.DB, c.run.holder(), r)
	if err != nil {
		return c.interrupted("read the journal", err)
	}
	wentOn := goneOnFrom(records)
	for _, record := range records {
		if record.At.step == c.at.step && record.State == failureOpen && wentOn[record.ID] {
			return replayOf(record)
		}
	}
	if callerRuns {
		return &Stop{State: schema.Retrying, Reason: schema.ReasonEffectUnknown, Wait: time.Second,
			Err: c.errorf("not called yet: it has failed for another task, which is still running and may make up for it")}
	}
	return nil
}

// holdIfAnothers keeps a task from taking another consumer's call for its own, where the two only
// happen to have one key. Along a handoff the hops differ, and semel.WithKey notes its callers.
func (c *call) holdIfAnothers(ctx context.Context, r *Effect) error {
	run := c.run
	isMessage := run.waits != nil
	if !isMessage || r.State == EffectFailed || r.Consumer == run.Consumer || !run.isOwn(r.Scope, r.Key, r.Hop) || !c.foreignTask().IsZero() {
		return nil
	}
	ctx, cancel := run.Borrow(ctx)
	defer cancel()
	own, err := isOwnCallOfAWorker(ctx, run.DB, r)
	switch {
	case err != nil:
		return c.interrupted("read the journal", err)
	case !own:
		return nil
	}
	return &Stop{State: schema.Held, Reason: schema.ReasonSharedCall, Err: c.errorf(
		"consumer %s has used this effect and label for its own task with this key; if both must call, give one effect another name", r.Consumer)}
}
