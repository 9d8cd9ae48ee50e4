package await_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/tasks"
)

// stalling is a model that hangs the first time that it is asked, and then answers at once.
type stalling struct {
	asked   atomic.Int32
	stalled chan struct{}
}

func newStalling() *stalling { return &stalling{stalled: make(chan struct{})} }

func (m *stalling) ask(ctx context.Context) (string, error) {
	if m.asked.Add(1) > 1 {
		return "first", nil
	}
	close(m.stalled)
	<-ctx.Done()
	return "", ctx.Err()
}

// watched returns a context that is cancelled once the model has stalled.
func (m *stalling) watched(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		select {
		case <-m.stalled:
			time.Sleep(50 * time.Millisecond) // In a rerun, a model that was asked would have answered.
		case <-ctx.Done():
		}
	}()
	return ctx
}

func askSecond(ctx context.Context) (string, error) {
	return effect.Memo(ctx, "second", func(context.Context) (string, error) { return "second", nil })
}

func TestDraftThatFollowedAnAbortedStepIsTheOneThatIsSent(t *testing.T) {
	t.Parallel()
	for name, draft := range map[string]func(context.Context, *stalling) (string, error){
		"a watchdog round a memo": func(ctx context.Context, m *stalling) (string, error) {
			if text, err := effect.Memo(m.watched(ctx), "first", m.ask); !errors.Is(err, context.Canceled) || !effect.MustReturn(err) {
				return text, err
			}
			return askSecond(ctx)
		},
		"a watchdog inside a memo": func(ctx context.Context, m *stalling) (string, error) {
			if text, err := effect.Memo(ctx, "first", func(ctx context.Context) (string, error) { return m.ask(m.watched(ctx)) }); err == nil {
				return text, nil
			}
			return askSecond(ctx)
		},
		"a timeout that is read from the context": func(ctx context.Context, m *stalling) (string, error) {
			brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
			if text, err := effect.Memo(brief, "first", m.ask); err == nil || brief.Err() == nil {
				return text, err
			}
			return askSecond(ctx)
		},
		"an effect that came too late": func(ctx context.Context, m *stalling) (string, error) {
			watched := m.watched(ctx)
			if m.asked.Load() == 0 {
				_, _ = m.ask(watched)
			}
			call := func(ctx context.Context, _, _ string) (string, error) { return m.ask(ctx) }
			if text, err := (effect.Effect[string, string]{Name: "first", Call: call}).Do(watched, "draft", ""); err == nil {
				return text, nil
			}
			return askSecond(ctx)
		},
		"a hedge that does not wait for the loser": func(ctx context.Context, m *stalling) (string, error) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			answers := make(chan func() (string, error), 2)
			answer := func(text string, err error) { answers <- func() (string, error) { return text, err } }
			go func() { answer(effect.Memo(ctx, "first", m.ask)) }()
			go func() {
				<-m.watched(ctx).Done()
				answer(askSecond(ctx))
			}()
			return (<-answers)()
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, m := newRig(t), newStalling()
			r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				text, err := draft(ctx, m)
				if err == nil {
					_, err = await.Signal[verdict](ctx, "approval", 0)
				}
				return text, err
			}, func(cfg *consumer.Config) { cfg.Lease = time.Minute }))
			r.submit("k", 0)
			r.waitPhase("k", tasks.Waiting)
			r.signal("k", "approval", yes, tasks.Delivered)
			r.wantResult("k", "second")
			wantEqual(t, "the requests to the first model", m.asked.Load(), 1)
		})
	}
}

func TestStepThatWasCancelledForAReturnedErrorIsTriedAgain(t *testing.T) {
	t.Parallel()
	for name, both := range map[string]func(ctx context.Context, fails, stalls func(context.Context) error) error{
		"errgroup": func(ctx context.Context, fails, stalls func(context.Context) error) error {
			group, ctx := errgroup.WithContext(ctx)
			group.Go(func() error { return fails(ctx) })
			group.Go(func() error { return stalls(ctx) })
			return group.Wait()
		},
		"no cause": func(ctx context.Context, fails, stalls func(context.Context) error) error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			var group sync.WaitGroup
			var stalled error
			group.Go(func() { stalled = stalls(ctx) })
			err := fails(ctx)
			if err != nil {
				cancel()
			}
			if group.Wait(); err != nil {
				return err
			}
			return stalled
		},
	} {
		m := newStalling()
		t.Run(name, habit{phase: tasks.Done, calls: "audit pay", handle: func(ctx context.Context, s *shop) error {
			err := both(ctx, func(ctx context.Context) error {
				<-m.stalled
				return s.call(ctx, "pay", errUnavailable)
			}, func(ctx context.Context) error {
				_, err := effect.Memo(ctx, "first", m.ask)
				return err
			})
			return errors.Join(err, s.call(ctx, "audit", nil))
		}}.check)
	}
}
