//go:build deployment

package release_test

import (
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/testing/testenv"
)

// addStream makes the stream EVENTS_KEY, for the subjects under KEY. With a limit above
// zero it refuses the messages beyond that.
func (r record) addStream(limit int64) {
	r.eventStream(jetstream.StreamConfig{Name: "EVENTS_" + r.key, Subjects: []string{r.key + ".>"}, MaxMsgs: limit, Discard: jetstream.DiscardNew})
}

// burst gives the events of the step of that name.
func burst() (events []string) {
	for i := range 20 {
		events = append(events, fmt.Sprint("event KEY ", i))
	}
	return events
}

// leaveBundle kills a worker that has published part of a bundle, and recorded none of that.
func leaveBundle(r record) {
	r.addStream(8)
	r.worker("bundling")
	// A relay bundles only for a stream that it has just used.
	r.as("KEY-before").submitTo("bundling.short", "emit:"+r.key+".part")
	r.awaitStored(`outbox_sent WHERE parent = 'KEY-before' HAVING count(*) = 2`)

	lock, err := r.Pool.Begin(r.t.Context())
	must(r.t, err)
	defer lock.Rollback(r.t.Context())
	_, err = lock.Exec(r.t.Context(), `LOCK semel.outbox_sent IN EXCLUSIVE MODE`)
	must(r.t, err)
	r.submitTo("bundling.short", "burst:KEY.part")
	testenv.Eventually(r.t, "the stream to fill", func() bool { return len(r.events("EVENTS_"+r.key)) == 8 })
	r.killWorker("bundling")
	// Postgres would go on with what the dead worker had sent, once it got the lock.
	const blocked = `FROM pg_locks WHERE relation = 'semel.outbox_sent'::regclass AND NOT granted`
	testenv.Eventually(r.t, "the worker's sessions to end", func() bool { return r.Count(`SELECT count(pg_terminate_backend(pid)) `+blocked) == 0 })
}

var messageKinds = []kind{
	{
		key: "delayed", script: "emit-later:KEY.a",
		before: func(r record) { r.addStream(0) },
		stored: []string{`outbox WHERE subject = 'KEY.a' AND not_before > now()`},
		hasten: []string{`UPDATE semel.outbox SET not_before = $1, due_at = $1 WHERE subject = 'KEY.a'`},
		want:   done("KEY", "event KEY KEY.a"),
		finally: func(r record) {
			if r.Messages("EVENTS_" + r.key)[0].Time.Before(r.due) {
				r.t.Error("the delayed message was sent early")
			}
		},
	},
	{
		key: "stuck", script: "emit:KEY.a",
		stored: []string{`outbox WHERE subject = 'KEY.a' AND reason = 'no_stream'`},
		after:  func(r record) { r.addStream(0) },
		want:   done("KEY", "event KEY KEY.a"),
	},
	{
		// The first has no stream, and holds up the others, which have one.
		key: "in-order", script: "emit-in-order:late.z emit-in-order:KEY.m emit-in-order:KEY.z emit-in-order:KEY.a",
		before: func(r record) { r.addStream(0) },
		stored: []string{`outbox WHERE subject = 'late.z' AND reason = 'no_stream'`, `outbox WHERE ordering_key = 'KEY' HAVING count(*) = 4`},
		after: func(r record) {
			r.eventStream(jetstream.StreamConfig{Name: "EVENTS_" + r.key, Subjects: []string{r.key + ".>", "late.>"}})
		},
		want: done("KEY", "event KEY late.z", "event KEY KEY.m", "event KEY KEY.z", "event KEY KEY.a"),
		finally: func(r record) {
			r.wantInOrder(r.events("EVENTS_"+r.key), "event KEY late.z", "event KEY KEY.m", "event KEY KEY.z", "event KEY KEY.a")
		},
	},
	{
		// It comes after every other kind that starts a worker, whose relay could take the bundle over.
		key: "bundled", since: 2,
		stopped: leaveBundle,
		stored:  []string{`outbox WHERE parent = 'KEY' AND carries`, `outbox_bundled WHERE parent = 'KEY' HAVING count(*) = 19`},
		after:   func(r record) { r.addStream(0) },
		want:    append(done("KEY-before", "event KEY-before KEY.part"), done("KEY", burst()...)...),
	},
	{
		key:     "enqueued",
		stopped: func(r record) { r.wantIn(r.door("enqueue/KEY.a"), "200") },
		stored:  []string{`outbox WHERE key = 'KEY' AND consumer = 'producer'`},
		after:   func(r record) { r.addStream(0) },
		want:    done("KEY"),
	},
}
