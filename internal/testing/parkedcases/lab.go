// Package parkedcases makes real workers park tasks and leave messages stuck, one
// for each reason, for the tests of the operator's tools.
//
//	lab := parkedcases.New(t)
//	c := lab.Park("permanent") // it is parked, and no worker runs
//	c.Mend()                   // the cause is gone, and a worker runs
//	// Redrive c.Key here.
//	c.AwaitSettled()           // now c.Orders() is 1
//
// A case has a consumer of its own, named after its reason, so any number of
// them can share a lab.
package parkedcases

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/testenv"
)

// Lab is a migrated database, the streams TASKS and EVENTS, and the business
// tables orders(key, charge), charges(key, id) and refunds(key). The last two
// stand for a provider's books. None has a unique constraint.
type Lab struct {
	*testenv.Env
	t testing.TB
}

// New returns a lab that ends with the test. Its NATS server needs no
// credentials, and knows the given users too.
func New(t testing.TB, users ...*server.User) *Lab {
	t.Helper()
	env := testenv.NewMigrated(t, func(o *devservers.Options) {
		o.NATS.Configure = func(s *server.Options) {
			muted := &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{"out.no_answer"}}}
			s.Users, s.NoAuthUser = []*server.User{{Username: "anyone"}, {Username: "muted", Password: "muted", Permissions: muted}}, "anyone"
			s.Users = append(s.Users, users...)
		}
	})
	l := &Lab{Env: env, t: t}
	env.Exec(`CREATE TABLE orders (key text, charge text); CREATE TABLE charges (key text, id text); CREATE TABLE refunds (key text)`)
	env.Stream("TASKS", "tasks.>")
	env.Stream("EVENTS", "events.>")
	return l
}

func (l *Lab) must(err error) {
	if l.t.Helper(); err != nil {
		l.t.Fatal(err)
	}
}

// Config is the settings of a quick worker on the subjects tasks.NAME.>.
func (l *Lab) Config(name string) consumer.Config {
	return consumer.Config{
		Pool: l.Pool, JetStream: l.JS, Stream: "TASKS", Name: name, Subjects: []string{"tasks." + name + ".>"},
		Lease: 5 * time.Second, IdleTimeout: testenv.Timeout, MinBackoff: 10 * time.Millisecond, MaxBackoff: 50 * time.Millisecond,
		Logger: testenv.Logger(l.t),
	}
}

// Run runs a worker until ctx ends, stop is called or the test ends.
func (l *Lab) Run(ctx context.Context, w *consumer.Worker) (stop func()) { return l.Go(ctx, w.Run) }

// Case is one parked task, or one task whose message is stuck.
type Case struct {
	// Reason is also the consumer's name.
	Reason string
	// Key is the task's. It is empty for no_key and invalid_key.
	Key string
	// State is the task's, or "stuck" for a message.
	State string

	lab    *Lab
	mended atomic.Bool
	stop   func()
}

// Orders counts the rows that the task has written.
func (c *Case) Orders() int { return c.count("orders") }

// Charges counts the task's calls that took effect.
func (c *Case) Charges() int { return c.count("charges") }

// Refunds counts the task's undos that took effect.
func (c *Case) Refunds() int { return c.count("refunds") }

func (c *Case) count(table string) int {
	return c.lab.Count(`SELECT count(*) FROM `+table+` WHERE key = $1`, c.Key)
}

// Delivered counts the copies of a stuck message in its stream, after Mend.
func (c *Case) Delivered() int { return len(c.lab.Messages(c.outStream())) }

// AwaitSettled waits until the task has left pending, and its message the outbox.
func (c *Case) AwaitSettled() {
	c.lab.t.Helper()
	c.await("to be settled", `SELECT NOT EXISTS (SELECT FROM semel.task_pending WHERE consumer = $1 AND key = $2)
		AND NOT EXISTS (SELECT FROM semel.relay_unsent WHERE consumer = $1 AND parent = $2)`, c.Key)
}

// AwaitParked waits until the task is in a state for a reason.
func (c *Case) AwaitParked(state, reason string) {
	c.lab.t.Helper()
	c.awaitKey(c.Key, state, reason)
}

func (c *Case) awaitKey(key, state, reason string) {
	c.lab.t.Helper()
	c.await("to be "+state+" for "+reason,
		`SELECT EXISTS (SELECT FROM semel.task_pending WHERE consumer = $1 AND key = $2 AND state = $3 AND reason = $4)`, key, state, reason)
}

func (c *Case) await(what, sql string, args ...any) {
	c.lab.t.Helper()
	testenv.Eventually(c.lab.t, "the case "+c.Reason+" "+what, func() bool {
		return testenv.Value[bool](c.lab.Env, sql, append([]any{c.Reason}, args...)...)
	})
}

// start runs the case's worker. Its handlers can stop it, to keep a task in a
// state that would not last.
func (c *Case) start(config consumer.Config) {
	ctx, halt := context.WithCancel(context.Background())
	charge := c.charge()
	config.Effects, config.OnDead = append(config.Effects, charge), c.onDead
	if c.Reason == "no_answer" && !c.mended.Load() {
		_, config.JetStream = testenv.Connect(c.lab.t, c.lab.NATS.URL(), nats.UserInfo("muted", "muted"))
	}
	// A relay takes any consumer's messages, and so would unstick another case's.
	config.DisableRelay = !c.mended.Load() && c.State != stuck
	w, err := consumer.New(config)
	c.lab.must(err)
	consumer.Handle(w, c.subject("short"), c.short)
	consumer.HandleLong(w, c.subject("long"), func(ctx context.Context, task *consumer.LongTask[order]) (string, error) {
		return c.long(ctx, task, charge, halt)
	})
	if c.mended.Load() {
		consumer.Handle(w, c.subject("new"), c.short)
	}
	c.stop = c.lab.Run(ctx, w)
}

func (c *Case) subject(handler string) string { return "tasks." + c.Reason + "." + handler }
