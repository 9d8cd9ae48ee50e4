package await_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel/await"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/tasks"
)

func TestMemoThatIsReplayedHasUsedUpItsMessages(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		next := func(ctx context.Context) (string, error) { return await.Next[string](ctx, "chat", time.Hour) }
		first, err1 := effect.Memo(ctx, "first", next)
		err2 := rerun(ctx, "think")
		second, err3 := effect.Memo(ctx, "second", next)
		third, err4 := next(ctx)
		return first + second + third, errors.Join(err1, err2, err3, err4, rerun(ctx, "settle"))
	}))
	for _, said := range []string{"a", "b", "c"} {
		r.send("k", said, said, tasks.Stored)
	}
	r.submit("k", 0)
	r.wantResult("k", "abc")
}

func TestMemoThatIsTriedAgainHasItsSignalAgain(t *testing.T) {
	r := newRig(t)
	var tries atomic.Int32
	r.run(r.worker(func(ctx context.Context, _ *job) (summary string, err error) {
		for range 2 {
			summary, err = effect.Memo(ctx, "summary", func(ctx context.Context) (string, error) {
				got, err := await.Signal[verdict](ctx, "approval", 0)
				if err == nil && tries.Add(1) == 1 {
					err = errBusy
				}
				return fmt.Sprint(got.Approved), err
			})
		}
		return summary, err
	}))
	r.signal("k", "approval", yes, tasks.Stored)
	r.submit("k", 0)
	r.wantResult("k", "true")
}

func TestMemoThatIsReplayedHasUsedUpItsSignal(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		for _, cents := range []int{500, 90_000} {
			label := fmt.Sprint("pay ", cents)
			_, err := effect.Memo(ctx, label, func(ctx context.Context) (verdict, error) { return await.Signal[verdict](ctx, "approval", 0) })
			if err == nil {
				_, err = r.charge.Do(ctx, label, cents)
			}
			if err = cmp.Or(err, rerun(ctx, label)); err != nil {
				return "", err
			}
		}
		return "paid both", nil
	}))
	r.signal("k", "approval", yes, tasks.Stored)
	r.submit("k", 0)
	r.wantStopped("k", tasks.Dead, "await.Next")
	wantEqual(t, "payments", r.calls.Load(), 1)
}
