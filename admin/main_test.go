package admin_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/parkedcases"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// desk is a lab and an operator at work in it.
type desk struct {
	*parkedcases.Lab
	*admin.Admin
	t *testing.T
}

func newDesk(t *testing.T, users ...*server.User) desk {
	t.Parallel()
	lab := parkedcases.New(t, users...)
	a, err := admin.New(admin.Config{Pool: testenv.Pool(t, lab.DatabaseURL), JetStream: lab.JS})
	d := desk{lab, a, t}
	d.must(err)
	return d
}

func (d desk) must(err error) {
	if d.t.Helper(); err != nil {
		d.t.Fatal(err)
	}
}

// do requires how many targets an action applies to and skips.
func (d desk) do(r admin.Request, applied, skipped int) *admin.Result {
	d.t.Helper()
	r.Actor = "tester"
	result, err := d.Do(d.t.Context(), r)
	d.must(err)
	if result.Applied != applied || result.Skipped != skipped {
		d.t.Fatalf("%s applied to %d and skipped %d, want %d and %d: %+v",
			r.Action, result.Applied, result.Skipped, applied, skipped, result.Targets[:min(5, len(result.Targets))])
	}
	return result
}

func onKey(action admin.Action, key string) admin.Request {
	return admin.Request{Action: action, Filter: admin.Filter{Key: key}}
}

func onRef(action admin.Action, ref string) admin.Request {
	return admin.Request{Action: action, Filter: admin.Filter{Refs: []string{ref}}}
}

func (d desk) await(want int, sql string, args ...any) {
	d.t.Helper()
	testenv.Eventually(d.t, fmt.Sprintf("%d from %s", want, sql), func() bool { return d.Count(sql, args...) == want })
}

func (d desk) require(want int, sql string, args ...any) {
	d.t.Helper()
	if got := d.Count(sql, args...); got != want {
		d.t.Fatalf("%s gives %d, want %d", sql, got, want)
	}
}

func (d desk) worker(config consumer.Config) *consumer.Worker {
	w, err := consumer.New(config)
	d.must(err)
	return w
}

func (d desk) submit(subject, key string) {
	d.t.Helper()
	d.must(consumer.Submit(d.t.Context(), d.JS, subject, key, 1))
}

// deadTasks kills the tasks k0, k1, … and leaves their worker running. It
// writes orders once open is set.
func (d desk) deadTasks(n int) (open *atomic.Bool, stop func()) {
	open = new(atomic.Bool)
	w := d.worker(d.Config("shop"))
	consumer.Handle(w, "tasks.shop.*", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[int]) (int, error) {
		if !open.Load() {
			return 0, semel.Permanent(errors.New("the shop is Closed"))
		}
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1, '')`, task.Key)
		return 0, err
	})
	stop = d.Run(d.t.Context(), w)
	for i := range n {
		d.submit([]string{"tasks.shop.even", "tasks.shop.odd"}[i%2], fmt.Sprint("k", i))
	}
	d.await(n, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
	return open, stop
}
