package await_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// A model is told that a payment has failed, and says to pay in another way. By then another run
// has taken over, and has paid after all. It must not be given that answer.
func TestAMemoThatAnswersAFailureIsNotStoredAfterATakeover(t *testing.T) {
	for _, isNested := range []bool{false, true} {
		t.Run(fmt.Sprint("nested=", isNested), func(t *testing.T) {
			r := newRig(t)
			var tries atomic.Int32
			pay := effect.Effect[int, int]{Name: "pay", Call: func(context.Context, string, int) (int, error) {
				if tries.Add(1) == 1 {
					return 0, semel.Definite(errors.New("busy"))
				}
				return 1, nil
			}}
			asking, paid, answered := make(chan struct{}, 1), make(chan struct{}), make(chan struct{})
			until := func(done chan struct{}) {
				select {
				case <-done:
				case <-t.Context().Done():
				}
			}
			turn := func(ctx context.Context) (string, error) {
				_, failure := pay.Do(ctx, "order", 1)
				if effect.MustReturn(failure) {
					return "", failure
				}
				if failure == nil && r.runs.Load() == 2 {
					close(paid)
					until(answered)
				}
				return effect.Memo(ctx, "next", func(context.Context) (string, error) {
					if failure == nil {
						return "done", nil
					}
					asking <- struct{}{}
					until(paid)
					return "pay in another way", nil
				})
			}
			handle := func(ctx context.Context, task *job) (next string, err error) {
				if r.runs.Load() == 1 {
					defer close(answered)
					defer func() { _, _ = task.Tx(ctx) }() // It waits for the memo's write.
				}
				if isNested {
					return effect.Memo(ctx, "turn", turn)
				}
				return turn(ctx)
			}
			lasting := func(cfg *consumer.Config) { cfg.Lease = time.Minute }
			r.run(r.worker(handle, lasting))
			r.submit("order", 0)
			testenv.Receive(t, "the model is asked", asking)
			r.Exec(`UPDATE semel.task_pending SET token = gen_random_uuid(), due_at = now()`)
			r.run(r.worker(handle, lasting))
			r.wantResult("order", "done")
		})
	}
}

// A worker that cannot renew its lease cancels the handler's context, though nobody may have taken
// over yet. The failure that follows is tried again, so an answer to it must not be kept.
func TestAMemoThatAnswersAFailureIsNotMadeOnceItsContextIsCancelled(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		if r.runs.Load() == 1 {
			cancel()
		}
		_, failure := effect.Memo(ctx, "look", func(ctx context.Context) (string, error) { return "found", ctx.Err() })
		next, err := effect.Memo(ctx, "next", func(context.Context) (string, error) { return fmt.Sprint("found: ", failure == nil), nil })
		if failure != nil {
			return "", semel.Snooze(time.Millisecond)
		}
		return next, err
	}))
	r.submit("order", 0)
	r.wantResult("order", "found: true")
}
