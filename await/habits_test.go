package await_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

// shop is the providers of one task. Each has its error the first time, and then succeeds.
type shop struct {
	mu    sync.Mutex
	asked map[string]bool
	calls []string
	runs  int
}

func (s *shop) call(ctx context.Context, name string, firstTime error) error {
	_, err := effect.Effect[string, string]{Name: "call", Call: func(context.Context, string, string) (string, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if firstTime != nil && !s.asked[name] {
			s.asked[name] = true
			return "", firstTime
		}
		s.calls = append(s.calls, name)
		return name, nil
	}}.Do(ctx, name, name)
	return err
}

// rerun stops the first run, as a wait does.
func (s *shop) rerun(ctx context.Context) error {
	if s.runs > 1 {
		return nil
	}
	return await.Sleep(ctx, "pause", time.Hour)
}

// habit is a way in which handlers are commonly written, and how its task must end.
type habit struct {
	handle func(ctx context.Context, s *shop) error
	phase  tasks.Phase
	calls  string
}

func (h habit) check(t *testing.T) {
	r, s := newRig(t), &shop{asked: map[string]bool{}}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		s.mu.Lock()
		s.runs++
		s.mu.Unlock()
		return "", h.handle(ctx, s)
	}, func(cfg *consumer.Config) {
		cfg.Lease, cfg.MaxAttempts, cfg.MinBackoff, cfg.MaxBackoff = time.Minute, 5, time.Millisecond, time.Millisecond
	}))
	r.submit("k", 0)
	var state tasks.State
	testenv.Eventually(t, "the task ends or is held", func() bool {
		var err error
		state, err = r.tasks.State(t.Context(), "k")
		must(t, err)
		if state.Phase == tasks.Waiting {
			r.pass(time.Hour)
		}
		return slices.Contains([]tasks.Phase{tasks.Done, tasks.Held, tasks.Dead}, state.Phase)
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	wantEqual(t, "the phase, with the error "+state.Error, state.Phase, h.phase)
	wantEqual(t, "the calls", strings.Join(slices.Sorted(slices.Values(s.calls)), " "), h.calls)
}

var errUnavailable = semel.Definite(errors.New("status 503"))

func TestErrgroupThatCancelsRetriesWhatIsLeft(t *testing.T) {
	habit{phase: tasks.Done, calls: "a b c d e f", handle: func(ctx context.Context, s *shop) error {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(2)
		for _, name := range strings.Fields("a b c d e f") {
			group.Go(func() error { return s.call(ctx, name, map[string]error{"c": errUnavailable}[name]) })
		}
		return group.Wait()
	}}.check(t)
}

func TestLoopOverAMapRetriesWhatIsLeft(t *testing.T) {
	habit{phase: tasks.Done, calls: "a b c d e", handle: func(ctx context.Context, s *shop) error {
		for name, failure := range map[string]error{"a": nil, "b": errUnavailable, "c": nil, "d": errUnavailable, "e": nil} {
			if err := s.call(effect.AnyOrder(ctx), name, failure); err != nil {
				return err
			}
		}
		return nil
	}}.check(t)
}

func TestFallbackInsideAMemoKeepsItsFailureFromAnotherTry(t *testing.T) {
	habit{phase: tasks.Held, calls: "second", handle: func(ctx context.Context, s *shop) error {
		failure := s.call(ctx, "first", errUnavailable)
		if failure == nil {
			return nil
		}
		_, err := effect.Memo(ctx, "fall back", func(ctx context.Context) (bool, error) { return true, s.call(ctx, "second", nil) })
		return errors.Join(failure, err, s.rerun(ctx))
	}}.check(t)
}

func TestFailureThatAMemoReturnsAsTextIsTriedAgain(t *testing.T) {
	habit{phase: tasks.Done, calls: "a b", handle: func(ctx context.Context, s *shop) error {
		_, err := effect.Memo(ctx, "tool", func(ctx context.Context) (bool, error) {
			if err := s.call(ctx, "a", errUnavailable); err != nil {
				return false, fmt.Errorf("the tool failed: %v", err) //nolint:errorlint // That is the habit.
			}
			return true, nil
		})
		return errors.Join(err, s.call(ctx, "b", nil))
	}}.check(t)
}

// fallBackIf is a handler that turns to a second provider if it knows the error of its first step.
func fallBackIf(first func(context.Context, *shop) error, knows func(error) bool) habit {
	return habit{phase: tasks.Done, calls: "second", handle: func(ctx context.Context, s *shop) error {
		if err := first(ctx, s); !knows(err) {
			return err
		}
		return errors.Join(s.call(ctx, "second", nil), s.rerun(ctx))
	}}
}

func TestFallbackAfterATimeoutIsRetraced(t *testing.T) {
	t.Parallel()
	slow := func(ctx context.Context, _ *shop) error {
		ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		_, err := effect.Memo(ctx, "ask", func(ctx context.Context) (bool, error) { <-ctx.Done(); return false, ctx.Err() })
		return err
	}
	t.Run("errors.Is", fallBackIf(slow, func(err error) bool { return errors.Is(err, context.DeadlineExceeded) }).check)
	t.Run("net.Error", fallBackIf(slow, func(err error) bool {
		netErr, ok := errors.AsType[net.Error](err)
		return ok && netErr.Timeout()
	}).check)
}

// sdkError has the shape of the errors of providers' SDKs, which JSON does not keep whole.
type sdkError struct {
	StatusCode int `json:"-"`
	Request    *http.Request
	body       string
}

func (e *sdkError) Error() string { return e.body }

func TestFallbackByTheStatusOfAnSDKErrorIsRetraced(t *testing.T) {
	limited := &sdkError{StatusCode: http.StatusTooManyRequests, Request: &http.Request{}, body: "slow down"}
	fallBackIf(func(ctx context.Context, s *shop) error { return s.call(ctx, "first", semel.Definite(limited)) }, func(err error) bool {
		answer, ok := errors.AsType[*sdkError](err)
		return ok && answer.StatusCode == http.StatusTooManyRequests
	}).check(t)
}

func TestErrgroupSettlesAnUnknownCallBeforeItsSiblingMakesANewOne(t *testing.T) {
	r, o := newRig(t), new(outside)
	charge := o.effect("charge")
	call := charge.Call
	charge.Settle, charge.Call = 200*time.Millisecond, func(ctx context.Context, reference, in string) (string, error) {
		_, _ = call(ctx, reference, in)
		return "", io.ErrUnexpectedEOF
	}
	charge.Lookup = func(context.Context, string, string) (string, effect.Status, error) {
		if r.runs.Load() == 1 {
			return "", effect.Absent, io.ErrUnexpectedEOF
		}
		return "paid", effect.Done, nil
	}
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		mailAfter, chargeAfter := 0*time.Millisecond, 300*time.Millisecond // Each reads something first.
		if r.runs.Load() == 1 {
			mailAfter, chargeAfter = time.Minute, 0
		}
		all, ctx := errgroup.WithContext(ctx)
		for after, e := range map[time.Duration]effect.Effect[string, string]{mailAfter: o.effect("mail"), chargeAfter: charge} {
			all.Go(func() error {
				if after > 0 && !pace.Sleep(ctx, after) {
					return ctx.Err()
				}
				_, err := e.Do(ctx, "order", "ann")
				return err
			})
		}
		return "done", all.Wait()
	}, retrying))
	r.submit("k", 0)
	r.wantResult("k", "done")
	o.want(t, "charge ann, mail ann")
}
