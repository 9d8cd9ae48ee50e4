package consumer_test

import (
	"context"
	"log"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
)

// longChildVariable turns the test binary into a worker with a long handler. It
// holds the step at which the worker kills itself, or longPoison.
const (
	longChildVariable = "SEMEL_TEST_LONG_CHILD"
	longPoison        = "poison"
)

func init() {
	if fate := os.Getenv(longChildVariable); fate != "" {
		longChildMain(fate)
	}
}

func (r *rig) longChild(fate string) *process.Process {
	r.t.Helper()
	self, err := os.Executable()
	must(r.t, err)
	return testenv.Start(r.t, process.Options{Path: self, Env: append(r.Environ(), longChildVariable+"="+fate)})
}

// longOnTable is a provider that keeps its charges in a table, to outlive the child.
func longOnTable(pool *pgxpool.Pool) longEffect {
	return longEffect{Name: "charge", Timeout: 10 * time.Minute, Call: func(ctx context.Context, reference string, _ int) (string, error) {
		_, err := pool.Exec(ctx, `INSERT INTO charges VALUES ($1)`, reference)
		return reference, err
	}}
}

func longChildMain(fate string) {
	pool, err := pgxpool.New(context.Background(), os.Getenv("DATABASE_URL"))
	check(err)
	conn, err := nats.Connect(os.Getenv("NATS_URL"), nats.MaxReconnects(-1), nats.Timeout(testenv.Timeout))
	check(err)
	js, err := jetstream.New(conn)
	check(err)
	w, err := consumer.New(consumer.Config{Pool: pool, JetStream: js, Stream: "TASKS", Name: "orders", Lease: time.Second, MaxAttempts: 2})
	check(err)
	consumer.HandleLong(w, placeOrder, func(ctx context.Context, task *longTask) (struct{}, error) {
		if fate != longPoison {
			return struct{}{}, longCalling(longOnTable(pool), "a")(ctx, task)
		}
		// The neighbours are the slower, so that each dies with it whenever the two run together.
		if time.Sleep(100 * time.Millisecond); task.Key == longPoison {
			childDie("poisoned")
		}
		time.Sleep(300 * time.Millisecond)
		return struct{}{}, nil
	})
	log.Fatal(w.Run(probe.With(context.Background(), func(e probe.Event) {
		if string(e.Step) == fate {
			childDie("reached " + fate)
		}
	})))
}

func TestLongWorkerKilledAroundACallNeverRepeatsIt(t *testing.T) {
	t.Parallel()
	for step, resolution := range map[probe.Step]admin.Action{
		probe.BeforeIntent: "", probe.BeforeCall: admin.ResolveAbsent, probe.AfterCall: admin.ResolveDone, probe.AfterOutcome: "",
	} {
		t.Run(string(step), func(t *testing.T) {
			r := newRig(t)
			r.Exec(`CREATE TABLE charges (reference text)`)
			r.order("o1")
			wantEqual(t, "the exit code", testenv.Wait(t, r.longChild(string(step))), -1)
			charges := r.Count(`SELECT count(*) FROM charges`)
			r.longSettle()
			r.run(r.longWorker(longCalling(longOnTable(r.Pool), "a"), leaseOf(time.Second)))
			if resolution != "" {
				r.wantParked("o1", "held", "effect_unknown", "did not report back")
				r.wantCount(1, `SELECT count(*) FROM semel.journal_effects WHERE state = 'unknown'`)
				r.wantCount(charges, `SELECT count(*) FROM charges`)
				r.longOperate(resolution, "o1")
			}
			r.wantOnce(1)
			r.wantCount(1, `SELECT count(*) FROM charges`)
		})
	}
}
