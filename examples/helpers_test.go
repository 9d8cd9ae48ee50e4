// Package examples_test drives the examples as black boxes: real processes, on
// real servers, judged by their tables and streams.
package examples_test

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// fleet is the running copies of one example.
type fleet struct {
	*testenv.Env
	t       *testing.T
	options process.Options
	copies  process.Fleet
}

func newFleet(t *testing.T, env *testenv.Env, example string, args ...string) *fleet {
	return &fleet{Env: env, t: t, options: process.Options{Path: testenv.Build(t, "./"+example), Args: args, Env: env.Environ()}}
}

// start starts n copies at once.
func (f *fleet) start(n int) {
	for range n {
		f.copies = append(f.copies, testenv.Start(f.t, f.options))
	}
}

// kill ends the n oldest copies with SIGKILL.
func (f *fleet) kill(n int) {
	f.t.Helper()
	must(f.t, f.copies.Alive())
	f.copies[:n].Kill()
	f.copies = f.copies[n:]
}

func (f *fleet) await(what string, cond func() bool) {
	f.t.Helper()
	testenv.Eventually(f.t, what, func() bool { must(f.t, f.copies.Alive()); return cond() })
}

// durable is nil until a copy has created it, and while NATS is away.
func (f *fleet) durable(name string) *jetstream.ConsumerInfo {
	c, err := f.JS.Consumer(f.t.Context(), "TASKS", name)
	if err != nil {
		return nil
	}
	return c.CachedInfo()
}

func (f *fleet) awaitReady(durable string) {
	f.t.Helper()
	f.await("the durable "+durable, func() bool { return f.durable(durable) != nil })
}

// awaitIdle waits until nothing more will happen without a person.
func (f *fleet) awaitIdle(durable string) {
	f.t.Helper()
	f.await("all work to end", func() bool {
		empty, _ := broker.Drained(f.t.Context(), f.JS, "TASKS", durable)
		return empty &&
			f.Count(`SELECT (SELECT count(*) FROM semel.task_pending WHERE due_at IS NOT NULL) + (SELECT count(*) FROM semel.relay_unsent)`) == 0
	})
}

// drain stops every copy with SIGTERM, and demands status 0.
func (f *fleet) drain() {
	f.t.Helper()
	for _, p := range f.copies {
		// A program cannot catch a signal before it has started.
		f.await("a copy to start", func() bool { return p.Output() != "" })
	}
	testenv.Drain(f.t, f.copies...)
	f.copies = nil
}

// send publishes as a producer in any language would.
func (f *fleet) send(subject, key, payload string) {
	f.t.Helper()
	_, err := f.JS.PublishMsg(f.t.Context(), &nats.Msg{Subject: subject, Header: nats.Header{"Idempotency-Key": {key}}, Data: []byte(payload)})
	must(f.t, err)
}

func (f *fleet) column(sql string) []string {
	f.t.Helper()
	return testenv.Value[[]string](f.Env, "SELECT array("+sql+")")
}

// events returns one member of each event.
func (f *fleet) events(subject, member string) (values []string) {
	f.t.Helper()
	for _, msg := range f.Messages("EVENTS") {
		var event map[string]string
		must(f.t, json.Unmarshal(msg.Data, &event))
		if msg.Subject != subject || len(event) != 1 {
			f.t.Fatalf("unexpected event %s %s", msg.Subject, msg.Data)
		}
		values = append(values, event[member])
	}
	return values
}

// requireSame compares two lists in any order, and names what is lost or extra.
func requireSame(t *testing.T, what string, got, want []string) {
	t.Helper()
	extra := map[string]int{}
	for _, s := range got {
		extra[s]++
	}
	for _, s := range want {
		extra[s]--
	}
	maps.DeleteFunc(extra, func(_ string, n int) bool { return n == 0 })
	for _, s := range slices.Sorted(maps.Keys(extra))[:min(10, len(extra))] {
		t.Errorf("%s: %+d of %q (%d differ)", what, extra[s], s, len(extra))
	}
}

var must = testenv.Must
