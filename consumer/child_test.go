package consumer_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
)

// childVariable turns the test binary into a worker that can be killed.
const childVariable = "SEMEL_TEST_CHILD"

type childSpec struct {
	Mode mode
	// Together is how many tasks to gather into a batch.
	Together int
	// The child stops when the task Key, or its event, reaches Step. It then
	// kills itself, unless it is to Wait until its table of orders has a comment.
	Step probe.Step
	Key  string
	Wait bool
	// Poison is the key of a task whose handler kills the child.
	Poison string
}

func (r *rig) startChild(spec childSpec) *process.Process {
	r.t.Helper()
	encoded, err := json.Marshal(spec)
	must(r.t, err)
	self, err := os.Executable()
	must(r.t, err)
	return testenv.Start(r.t, process.Options{Path: self, Env: append(r.Environ(), childVariable+"="+string(encoded))})
}

// childMain never returns.
func childMain(encoded string) {
	var spec childSpec
	check(json.Unmarshal([]byte(encoded), &spec))
	pool, err := pgxpool.New(context.Background(), os.Getenv("DATABASE_URL"))
	check(err)
	conn, err := nats.Connect(os.Getenv("NATS_URL"), nats.MaxReconnects(-1), nats.Timeout(testenv.Timeout))
	check(err)
	js, err := jetstream.New(conn)
	check(err)
	cfg := consumer.Config{Pool: pool, JetStream: js, Stream: "TASKS", Name: "orders", Lease: 2 * time.Second, IdleTimeout: testenv.Timeout, MaxAttempts: 2}
	if spec.Together > 0 {
		spec.Mode.together(spec.Together)(&cfg)
	}
	if spec.Wait {
		cfg.IdleTimeout = 2 * time.Second
	}
	w, err := consumer.New(cfg)
	check(err)
	spec.Mode.handle(w, placeThen(func(_ context.Context, _ pgx.Tx, task *orderTask) error {
		if task.Key == spec.Poison {
			childDie("poisoned")
		}
		return nil
	}))
	log.Fatal(w.Run(probe.With(context.Background(), func(e probe.Event) {
		if e.Step != spec.Step || e.Identity.Key != spec.Key && e.Identity.Parent != spec.Key {
			return
		}
		if !spec.Wait {
			childDie("reached " + string(e.Step))
		}
		fmt.Println("reached", e.Step)
		for done := false; !done; time.Sleep(20 * time.Millisecond) {
			check(pool.QueryRow(context.Background(), `SELECT obj_description('orders'::regclass) IS NOT NULL`).Scan(&done))
		}
	})))
}

func childDie(lastWords string) {
	fmt.Println(lastWords)
	self, err := os.FindProcess(os.Getpid())
	check(err)
	check(self.Kill())
	select {}
}
