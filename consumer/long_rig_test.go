package consumer_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
)

type (
	longTask    = consumer.LongTask[order]
	longHandler = func(context.Context, *longTask) error
	longEffect  = effect.Effect[int, string]
)

// longWorker's handler is think, and then place in the task's transaction.
func (r *rig) longWorker(think longHandler, edits ...func(*consumer.Config)) *consumer.Worker {
	w := r.worker(edits...)
	consumer.HandleLong(w, placeOrder, func(ctx context.Context, task *longTask) (receipt, error) {
		if err := think(ctx, task); err != nil {
			return receipt{}, err
		}
		tx, err := task.Tx(ctx)
		if err != nil {
			return receipt{}, err
		}
		return receipt{ID: task.Data.ID, Attempt: task.Attempt}, place(ctx, tx, &task.Task)
	})
	return w
}

var errLongLost = errors.New("the reply was lost")

// longBank is a provider that does not deduplicate.
type longBank struct {
	// answer, if set, is the error of the nth call, and whether it charges.
	answer func(n int32) (charges bool, err error)

	calls, charges, refunds atomic.Int32
	charged                 sync.Map // references
}

// longLosingFirst is a bank whose first call gets no reply.
func longLosingFirst(charges bool) *longBank {
	return &longBank{answer: func(n int32) (bool, error) {
		if n == 1 {
			return charges, errLongLost
		}
		return true, nil
	}}
}

// blind has no way to settle an unknown. Its calls time out and settle only by longSettle.
func (b *longBank) blind() longEffect {
	return longEffect{
		Name: "charge", Timeout: 10 * time.Minute, Settle: 10 * time.Minute,
		Call: func(_ context.Context, reference string, _ int) (_ string, err error) {
			charges, n := true, b.calls.Add(1)
			if b.answer != nil {
				charges, err = b.answer(n)
			}
			if charges {
				b.charged.Store(reference, true)
				b.charges.Add(1)
			}
			return reference, err
		},
		Undo: func(context.Context, string, int, string) error { b.refunds.Add(1); return nil },
	}
}

func (b *longBank) withLookup() longEffect {
	e := b.blind()
	e.Lookup = func(_ context.Context, reference string, _ int) (string, effect.Status, error) {
		if _, ok := b.charged.Load(reference); ok {
			return reference, effect.Done, nil
		}
		return "", effect.Absent, nil
	}
	return e
}

// longCalling makes the calls with these labels in turn, until one fails.
func longCalling(e longEffect, labels ...string) longHandler {
	return func(ctx context.Context, task *longTask) (err error) {
		for i := 0; i < len(labels) && err == nil; i++ {
			_, err = e.Do(ctx, labels[i], task.Data.Cents)
		}
		return err
	}
}

func longEffects(effects ...effect.Declared) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.Effects = effects }
}

// longSettle lets the timeout and the settle time of every call so far go by.
func (r *rig) longSettle() {
	r.Exec(`UPDATE semel.journal_effects SET deadline = deadline - interval '21 min'`)
}

// longOperate repeats an operator's action on a key until it applies.
func (r *rig) longOperate(action admin.Action, key string) {
	r.t.Helper()
	operator, err := admin.New(admin.Config{Pool: r.Pool})
	must(r.t, err)
	testenv.Eventually(r.t, string(action)+" applies", func() bool {
		request := admin.Request{Action: action, Filter: admin.Filter{Key: key}, Actor: "test"}
		switch action {
		case admin.ResolveDone:
			request.Output = []byte(`"found"`)
		case admin.ResolveAbsent:
			r.Exec(`UPDATE semel.journal_effects SET deadline = deadline - interval '21 min' WHERE state = 'unknown'`)
		}
		result, err := operator.Do(r.t.Context(), request)
		must(r.t, err)
		return result.Applied > 0
	})
}

// longFreeze starts a worker, and returns once it has reached the step. There it
// is as good as frozen: it stands still, and Postgres hears nothing from it. wake
// lets it go on, and returns when it has finished with its task.
func (r *rig) longFreeze(step probe.Step, think longHandler) (wake func()) {
	r.t.Helper()
	proxy, proxied := r.postgresProxy()
	frozen, thawed := make(chan struct{}), make(chan struct{})
	var once sync.Once
	stop := r.runIn(probe.With(context.Background(), func(e probe.Event) {
		if e.Step == step {
			once.Do(func() { proxy.Cut(); close(frozen); <-thawed })
		}
	}), r.longWorker(func(ctx context.Context, task *longTask) error {
		// A process that wakes up has not yet been told that its lease is lost.
		return think(context.WithoutCancel(ctx), task)
	}, proxied, leaseOf(time.Second), concurrencyOf(1)))
	wake = sync.OnceFunc(func() { proxy.Heal(); close(thawed); stop() })
	r.t.Cleanup(wake)
	testenv.Receive(r.t, "the worker reaches "+string(step), frozen)
	return wake
}
