package parkedcases

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

const stuck = "stuck"

func stateOf(reason string) string {
	for state, reasons := range map[string][]string{
		"dead":     {"failed", "panic", "permanent", "crashed", "no_key", "invalid_key", "no_ordering_key", "undecodable", "bad_expiry", "bad_message", "no_handler"},
		"conflict": {"conflict"},
		"retrying": {"snoozed", "interrupted", "abandoning", "effect_paused", "paused", "limited"},
		"held": {"too_old", "unclassified", "tx_ended", "dead_hook", "effect_unknown", "effect_partial", "look_alike", "undo_failed",
			"misread", "unreached_call", "shared_call"},
		stuck: {"no_stream", "too_large", "refused", "no_answer", "no_listener"},
	} {
		if slices.Contains(reasons, reason) {
			return state
		}
	}
	return ""
}

// Park produces a reason, once per lab, and leaves no worker running.
//
// The task has written its order if the reason is conflict, too_old, tx_ended or
// that of a stuck message. It has been charged if the reason is effect_unknown,
// effect_partial, abandoning, unreached_call, shared_call or undo_failed. For look_alike and effect_paused
// there is an earlier task with the key Key + "-first": done, and held with an
// unknown effect. Any relay sends the message of no_answer, so park that last.
func (l *Lab) Park(reason string) *Case {
	l.t.Helper()
	c := &Case{Reason: reason, Key: "order-" + reason, State: stateOf(reason), lab: l}
	config := l.Config(reason)
	switch reason {
	case "failed", "panic":
		config.MaxAttempts = 2
	case "no_handler":
		config.NoHandlerGrace = 50 * time.Millisecond
	case "interrupted":
		config.DrainTimeout = time.Millisecond
	case "abandoning":
		config.Concurrency = 1 // With a free lane, a poll that is under way could take the task back.
	case "too_old":
		config.Retention = 200 * time.Millisecond
	case "no_ordering_key":
		config.OrderingKey = func(consumer.Message) (string, error) { return "", errors.New("the order names no customer") }
	case "too_large":
		l.StreamWith(jetstream.StreamConfig{Name: c.outStream(), Subjects: []string{c.outSubject()}, MaxMsgSize: 16})
	case "refused":
		l.StreamWith(jetstream.StreamConfig{Name: c.outStream(), Subjects: []string{c.outSubject()}, MaxBytes: 16, Discard: jetstream.DiscardNew})
	case "no_listener":
		l.StreamWith(jetstream.StreamConfig{Name: c.outStream(), Subjects: []string{c.outSubject()}, Retention: jetstream.InterestPolicy})
	case "no_answer":
		l.Stream(c.outStream(), c.outSubject())
	case "crashed":
		c.crash()
		return c
	}
	if c.State == "" {
		l.t.Fatalf("parkedcases cannot produce the reason %q", reason)
	}
	c.start(config)
	c.provoke(config)
	if c.State == stuck {
		c.await("to be stuck", `SELECT EXISTS (SELECT FROM semel.relay_outbox WHERE consumer = $1 AND reason = $1)`)
	} else {
		c.AwaitParked(c.State, reason)
	}
	c.stop()
	return c
}

func (c *Case) provoke(config consumer.Config) {
	l := c.lab
	switch c.Reason {
	case "no_key", "invalid_key":
		msg := nats.NewMsg(c.subject("short"))
		if msg.Data, c.Key = []byte(`{"cents":100}`), ""; c.Reason == "invalid_key" {
			msg.Header.Set(semel.HeaderKey, `"unclosed`)
		}
		_, err := l.JS.PublishMsg(l.t.Context(), msg)
		l.must(err)
	case "undecodable":
		l.must(consumer.Submit(l.t.Context(), l.JS, c.subject("short"), c.Key, []byte(`{"cents":"a lot"}`)))
	case "bad_expiry":
		header := nats.Header{semel.HeaderKey: {c.Key}, semel.HeaderExpires: {"tomorrow"}}
		_, err := l.JS.PublishMsg(l.t.Context(), &nats.Msg{Subject: c.subject("short"), Header: header, Data: []byte(`{"cents":100}`)})
		l.must(err)
	case "no_handler":
		c.submit("new", c.Key, 100)
	case "conflict":
		c.submit("short", c.Key, 100)
		c.awaitOrder(c.Key)
		c.submit("short", c.Key, 200)
	case "too_old":
		c.submit("short", c.Key, 100)
		c.awaitOrder(c.Key)
		c.await("to be purged", `SELECT NOT EXISTS (SELECT FROM semel.task_keys WHERE consumer = $1)`)
		c.stop()
		l.must(l.JS.DeleteConsumer(l.t.Context(), "TASKS", c.Reason)) // The new durable starts over.
		c.start(config)
	case "look_alike":
		c.submit("long", c.Key+"-first", 100)
		c.awaitOrder(c.Key + "-first")
		c.submit("long", c.Key, 100)
	case "shared_call":
		c.chargeInAnotherConsumer()
		c.submit("long", c.Key, 100)
	case "effect_paused":
		c.submit("long", c.Key+"-first", 100)
		c.awaitKey(c.Key+"-first", "held", "effect_unknown")
		c.submit("long", c.Key, 200)
	case "interrupted", "abandoning", "unclassified", "effect_unknown", "effect_partial", "undo_failed", "paused", "limited", "misread", "unreached_call":
		c.submit("long", c.Key, 100)
	default:
		c.submit("short", c.Key, 100)
	}
}

// chargeInAnotherConsumer has a task with the same key make the case's call.
func (c *Case) chargeInAnotherConsumer() {
	l, name := c.lab, c.Reason+"-first"
	config := l.Config(name)
	config.DisableRelay, config.Effects = true, []effect.Declared{c.charge()}
	w, err := consumer.New(config)
	l.must(err)
	subject := "tasks." + name + ".long"
	consumer.HandleLong(w, subject, func(ctx context.Context, task *consumer.LongTask[order]) (string, error) {
		return c.charge().Do(ctx, "deposit", payment{task.Key, task.Data.Cents})
	})
	defer l.Run(context.Background(), w)()
	l.must(consumer.Submit(l.t.Context(), l.JS, subject, c.Key, order{100}))
	c.await("to be done by another consumer", `SELECT EXISTS (SELECT FROM semel.task_keys WHERE consumer = $1 || '-first' AND outcome = 'done')`)
}

// crash restarts a process that exits on the task, until the task is dead.
func (c *Case) crash() {
	l := c.lab
	program := testenv.Build(l.t, "github.com/semel/semel/internal/testing/parkedcases/crasher")
	c.submit("long", c.Key, 100)
	for testenv.Wait(l.t, testenv.Start(l.t, process.Options{Path: program, Env: l.Environ()})) == 7 {
	}
	c.AwaitParked(c.State, c.Reason)
}

// Mend removes the cause, as a deploy or a change to the broker would, and runs
// the case's worker until the test ends. What is held or dead stays so.
func (c *Case) Mend() {
	if c.mended.Store(true); c.State == stuck {
		c.lab.StreamWith(jetstream.StreamConfig{Name: c.outStream(), Subjects: []string{c.outSubject()}})
	}
	c.lab.Exec(`DELETE FROM semel.task_pauses WHERE applies_to = $1`, c.Reason)
	c.start(c.lab.Config(c.Reason))
}

// Submit sends the task again, as a producer that retries would.
func (c *Case) Submit() { c.submit("short", c.Key, 100) }

func (c *Case) submit(handler, key string, cents int) {
	c.lab.must(consumer.Submit(c.lab.t.Context(), c.lab.JS, c.subject(handler), key, order{cents}))
}

func (c *Case) awaitOrder(key string) {
	c.await("to write an order", `SELECT $1 <> '' AND EXISTS (SELECT FROM orders WHERE key = $2)`, key)
}

func (c *Case) outStream() string  { return "OUT_" + c.Reason }
func (c *Case) outSubject() string { return "out." + c.Reason }
