package semeltest_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/semeltest"
)

// recorder keeps the failures that a test expects.
type recorder struct {
	*testing.T
	failures []string
}

func (r *recorder) Errorf(format string, args ...any) {
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
}

func (r *recorder) has(phrase string) bool {
	return slices.ContainsFunc(r.failures, func(f string) bool { return strings.Contains(f, phrase) })
}

func (r *recorder) want(phrases ...string) {
	r.Helper()
	for _, phrase := range phrases {
		if !r.has(phrase) {
			r.T.Errorf("no failure says %q:\n%s", phrase, strings.Join(r.failures, "\n"))
		}
	}
}

// bank is a provider that does not deduplicate.
type bank struct {
	mu         sync.Mutex
	references []string
}

func (b *bank) charge(_ context.Context, reference string, _ int) (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.references = append(b.references, reference)
	return reference, nil
}

// effect has a timeout and a settle time that no test could sit out.
func (b *bank) effect() effect.Effect[int, string] {
	return effect.Effect[int, string]{Name: "charge", Call: b.charge, Timeout: time.Hour, Settle: time.Hour,
		Lookup: func(_ context.Context, reference string, _ int) (string, effect.Status, error) {
			b.mu.Lock()
			defer b.mu.Unlock()
			if slices.Contains(b.references, reference) {
				return reference, effect.Done, nil
			}
			return "", effect.Absent, nil
		}}
}

func (b *bank) chargedOnce() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.references) != 1 {
		return fmt.Errorf("%d charges", len(b.references))
	}
	return nil
}

type longHandler func(context.Context, *consumer.LongTask[int]) (string, error)

// agent declares a worker for the subject tasks.NAME.
func agent(env *semeltest.Env, name string, handler longHandler) {
	env.Worker(name, func(cfg consumer.Config) (*consumer.Worker, error) {
		cfg.Subjects = []string{"tasks." + name}
		w, err := consumer.New(cfg)
		if err == nil {
			consumer.HandleLong(w, "tasks."+name, handler)
		}
		return w, err
	})
}

func drillPayment(t *testing.T, pay func(context.Context, *bank) (string, error)) *recorder {
	r := &recorder{T: t}
	semeltest.Drill(r, func(env *semeltest.Env) func() error {
		b := &bank{}
		agent(env, "pay", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) { return pay(ctx, b) })
		env.Submit("tasks.pay", "k", 100)
		return func() error {
			if len(env.Parked()) > 0 {
				return errors.New("unfinished")
			}
			return b.chargedOnce()
		}
	})
	return r
}

// ExampleDrill shows the third wrong handler, which writes on the pool.

func TestDrillRefusesAScenarioThatRunsNoTask(t *testing.T) {
	t.Parallel()
	r := &recorder{T: t}
	semeltest.Drill(r, func(env *semeltest.Env) func() error {
		env.Worker("orders", newOrdersWorker)
		return func() error { return nil }
	})
	r.want("no task reached a handler")
}
