package effect_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// failer is what the rig needs of a test, or of one case of a property.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// rig is a program with no worker, and the provider that it calls.
type rig struct {
	*provider
	t      failer
	test   *testing.T
	url    string
	pool   *pgxpool.Pool
	ledger *effect.Ledger
}

// newRig also makes the test parallel.
func newRig(t *testing.T) *rig {
	t.Helper()
	t.Parallel()
	r := &rig{provider: newProvider(), t: t, test: t, url: testenv.MigratedDatabase(t)}
	r.pool = testenv.Pool(t, r.url)
	r.ledger = r.newLedger(effect.Config{Name: "shop", Pool: r.pool})
	return r
}

func (r *rig) newLedger(cfg effect.Config) *effect.Ledger {
	r.t.Helper()
	cfg.Logger = testenv.Logger(r.test)
	ledger, err := effect.NewLedger(cfg)
	r.must(err)
	return ledger
}

// throughProxy sends the ledger's statements through a proxy from now on.
func (r *rig) throughProxy() *wirefault.Postgres {
	r.t.Helper()
	proxy, err := wirefault.StartPostgres(r.url)
	r.must(err)
	r.test.Cleanup(proxy.Close)
	r.ledger = r.newLedger(effect.Config{Name: "shop", Pool: testenv.Pool(r.test, proxy.URL())})
	return proxy
}

// run is the context of one more attempt at the operation with this key.
func (r *rig) run(key string) context.Context { return runOf(r.ledger, key) }

func runOf(ledger *effect.Ledger, key string) context.Context {
	return ledger.Context(semel.WithKey(context.Background(), key))
}

// at returns a context under which fn runs whenever the step is reached.
func at(ctx context.Context, step probe.Step, fn func()) context.Context {
	return probe.With(ctx, func(e probe.Event) {
		if e.Step == step {
			fn()
		}
	})
}

// crashAt ends fn at the step, so that nothing after it is written, and reports
// whether fn got there.
func crashAt(ctx context.Context, step probe.Step, fn func(ctx context.Context)) (crashed bool) {
	defer func() {
		if crashed {
			_ = recover()
		}
	}()
	fn(at(ctx, step, func() { crashed = true; panic("crash") }))
	return crashed
}

// crash makes a call that does not get past the step.
func (r *rig) crash(e charger, key, label string, step probe.Step) {
	r.t.Helper()
	if !crashAt(r.run(key), step, func(ctx context.Context) { _, _ = e.Do(ctx, label, ten) }) {
		r.t.Fatalf("the call never reached %q", step)
	}
}

// pass lets time go by, as the ledger sees it. The tests' timeouts are long, so
// that a slow machine changes no result.
func (r *rig) pass(d time.Duration) {
	r.t.Helper()
	r.exec(`WITH paused AS (UPDATE semel.journal_breakers SET until = until - $1::interval),
			remembered AS (UPDATE semel.journal_memos SET created_at = created_at - $1::interval)
		UPDATE semel.journal_effects SET created_at = created_at - $1::interval, updated_at = updated_at - $1::interval,
			first_sent_at = first_sent_at - $1::interval, deadline = deadline - $1::interval, guard_until = guard_until - $1::interval`, d)
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	_, err := r.pool.Exec(context.Background(), sql, args...)
	r.must(err)
}

func value[T any](r *rig, sql string, args ...any) (v T) {
	r.t.Helper()
	r.must(r.pool.QueryRow(context.Background(), sql, args...).Scan(&v))
	return v
}

// state is empty if there is no record.
func (r *rig) state(key, label string) string {
	r.t.Helper()
	return value[string](r, `SELECT coalesce((SELECT state FROM semel.journal_effects WHERE key = $1 AND label = $2 AND undoes IS NULL), '')`, key, label)
}

// operate takes an operator's action on a key's effects, and returns to how many it applied.
func (r *rig) operate(action admin.Action, key, output string) int {
	r.t.Helper()
	operator, err := admin.New(admin.Config{Pool: r.pool})
	r.must(err)
	result, err := operator.Do(context.Background(), admin.Request{Action: action, Filter: admin.Filter{Key: key}, Actor: "test", Output: []byte(output)})
	r.must(err)
	return result.Applied
}

// do charges ten, and requires the given error, or none.
func (r *rig) do(ctx context.Context, e charger, label string, want error) receipt {
	r.t.Helper()
	out, err := e.Do(ctx, label, ten)
	r.is(err, want)
	return out
}

// doAnother is do with an input that tells it from the key's other calls, which a fresh context has not reached.
func (r *rig) doAnother(ctx context.Context, e charger, label string, want error) {
	r.t.Helper()
	in := ten
	in.Note = e.Name + label
	_, err := e.Do(ctx, label, in)
	r.is(err, want)
}

func (r *rig) must(err error) {
	r.t.Helper()
	r.is(err, nil)
}

func (r *rig) is(err, want error) {
	r.t.Helper()
	if !errors.Is(err, want) {
		r.t.Fatalf("got the error %v, want %v", err, want)
	}
}

func (r *rig) class(err error, want semel.Class) {
	r.t.Helper()
	if got, _ := semel.Classify(err); got != want || err == nil {
		r.t.Fatalf("the error %v has class %d, want %d", err, got, want)
	}
}

// saw requires all that the provider has been asked, in order.
func (r *rig) saw(want string) {
	r.t.Helper()
	equal(r, "what the provider saw", r.history(), want)
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.t.Helper()
	if got != want {
		r.t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
