package semeltest_test

import (
	"context"
	"testing"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/semeltest"
)

type oldQuote struct {
	Cents int `json:"cents"`
}

type newQuote struct {
	Amount int `json:"amount"`
}

// paying asks for a quote and charges it.
func paying[Quote any](charge effect.Effect[int, string], label string, quote Quote) longHandler {
	return func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
		if _, err := effect.Memo(ctx, "quote", func(context.Context) (Quote, error) { return quote, nil }); err != nil {
			return "", err
		}
		return charge.Do(ctx, label, 900)
	}
}

func drillUpgrade(t *testing.T, next func(charge effect.Effect[int, string]) longHandler) *recorder {
	t.Parallel()
	r := &recorder{T: t}
	semeltest.UpgradeDrill(r, func(env *semeltest.Env) func() error {
		b := &bank{}
		agent(env, "pay", paying(b.effect(), "deposit", oldQuote{900}))
		env.Upgrade("pay", func(cfg consumer.Config) (*consumer.Worker, error) {
			w, err := consumer.New(cfg)
			if err == nil {
				consumer.HandleLong(w, "tasks.pay", next(b.effect()))
			}
			return w, err
		})
		env.Submit("tasks.pay", "k", 100)
		return b.chargedOnce
	})
	if r.has("2 charges") {
		t.Errorf("a call was repeated: %q", r.failures)
	}
	return r
}

const afterTheCharge = "with an upgrade after effect's outcome is stored (charge):\n  "

func TestDrillShowsWhyATaskWasRefused(t *testing.T) {
	t.Parallel()
	r := &recorder{T: t}
	semeltest.Drill(r, func(env *semeltest.Env) func() error {
		env.Worker("pay", func(cfg consumer.Config) (*consumer.Worker, error) {
			w, err := consumer.New(cfg)
			if err == nil {
				consumer.HandleLong(w, "tasks.pay", func(ctx context.Context, _ *consumer.LongTask[int]) (cents int, err error) {
					for range 2 {
						cents, err = effect.Memo(ctx, "price", func(context.Context) (int, error) { return 5, nil })
					}
					return cents, err
				})
			}
			return w, err
		})
		env.Submit("tasks.pay", "k", 100)
		return func() error { return semel.ErrParked } // The first round is enough.
	})
	r.want("it is used twice in one run")
}

func TestAllowNewKeyTakesWildcards(t *testing.T) {
	t.Parallel()
	r := &recorder{T: t}
	env := semeltest.New(r)
	agent(env, "x", func(ctx context.Context, _ *consumer.LongTask[int]) (string, error) {
		return "", consumer.Submit(ctx, env.JetStream, "tasks.y.new", "a key of its own", 1)
	})
	env.Worker("y", func(cfg consumer.Config) (*consumer.Worker, error) {
		w, err := consumer.New(cfg)
		if err == nil {
			consumer.HandleLong(w, "tasks.y.>", func(context.Context, *consumer.LongTask[int]) (int, error) { return 0, nil })
		}
		return w, err
	})
	env.AllowNewKey("tasks.y.>")
	env.Submit("tasks.x", "k", 1)
	env.Run()
	if len(r.failures) > 0 || len(env.Messages("tasks.y.new")) != 1 {
		t.Errorf("want one task on tasks.y.new and no report, got %q", r.failures)
	}
}
