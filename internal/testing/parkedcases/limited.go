package parkedcases

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// Throttle leaves the named limit with one call running, which lasts as long as the
// test. A second call has been told by its provider to come back in half an hour, and
// a third has been put off for that long. metrics may be nil.
func (l *Lab) Throttle(name string, metrics metric.MeterProvider) {
	l.t.Helper()
	ledger, err := effect.NewLedger(effect.Config{Pool: l.Pool, Name: "agent", Logger: testenv.Logger(l.t), MeterProvider: metrics})
	l.must(err)
	ask := func(key string, call func(context.Context) (int, error)) error {
		ctx := ledger.Context(semel.WithKey(l.t.Context(), key))
		_, err := effect.LimitedMemo(ctx, effect.Limit{Name: name, AtOnce: 5}, "plan", call)
		return err
	}
	started, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		_ = ask("running", func(ctx context.Context) (int, error) {
			close(started)
			<-ctx.Done()
			return 0, ctx.Err()
		})
	}()
	l.t.Cleanup(func() { <-ended })
	testenv.Receive(l.t, "the first call", started)

	busy := func(context.Context) (int, error) { return 0, semel.RetryAfter(30*time.Minute, errors.New("busy")) }
	_ = ask("refused", busy) // The next call shows that it closed the limit.
	if err := ask("put-off", busy); !errors.Is(err, effect.ErrLimited) {
		l.t.Fatalf("a call under a closed limit gave %v", err)
	}
}
