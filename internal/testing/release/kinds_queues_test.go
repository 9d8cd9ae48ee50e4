//go:build deployment

package release_test

import (
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/testing/testenv"
)

// A task's ordering key is its key up to the dot. These keys are not in sorted order.
var inLine = []string{"KEY.head", "KEY.z", "KEY.a", "KEY.m", "KEY.b"}

// lineUp submits the tasks of inLine, and gives the first the script.
func (r record) lineUp(handler, script string) {
	for _, key := range inLine {
		r.as(key).submitTo(handler, script)
		script = ""
	}
}

func lineDone(headsResult string) (facts []string) {
	for _, key := range inLine[1:] {
		facts = append(facts, done(key)...)
	}
	return append(facts, done(inLine[0]+headsResult)...)
}

func (r record) wantLineInOrder() {
	r.t.Helper()
	keys := testenv.Value[[]string](r.Env, `SELECT ARRAY(SELECT split_part(fact, ' ', 2) FROM facts ORDER BY seq)`)
	r.wantInOrder(keys, inLine...)
}

const blockedLine = `queue_tracks t WHERE ordering_key = 'KEY' AND state = 'blocked' AND (SELECT count(*) FROM semel.queue_entries WHERE track = t.id) = 5`

var queueKinds = []kind{
	{
		key: "behind-dead", since: 2,
		before: func(r record) { r.lineUp("ordered.short", "die") },
		stored: []string{blockedLine, `pending WHERE key = 'KEY.head' AND state = 'dead'`},
		after: func(r record) {
			// A task that comes after the upgrade takes its place behind them.
			r.as("KEY.later").submitTo("ordered.short", "")
			testenv.Eventually(r.t, "the later task to be queued", func() bool { return strings.Contains(r.operate("state KEY.later"), "queued") })
			r.operate("redrive --yes --key KEY.head")
		},
		want: slices.Concat(lineDone(""), done("KEY.later")),
		finally: func(r record) {
			r.wantLineInOrder()
			r.wantInOrder(r.rows(), "row KEY.b", "row KEY.later")
		},
	},
	{
		key: "behind-retrying", since: 2,
		before:  func(r record) { r.lineUp("ordered.long", "snooze") },
		stored:  []string{blockedLine, `pending WHERE key = 'KEY.head' AND reason = 'snoozed'`},
		hasten:  []string{`UPDATE semel.pending SET due_at = $1 WHERE key = 'KEY.head'`},
		want:    lineDone(""),
		finally: record.wantLineInOrder,
	},
	{
		key: "behind-waiting", since: 2,
		before:  func(r record) { r.lineUp("ordered.long", "signal:go") },
		stored:  []string{blockedLine, `pending WHERE key = 'KEY.head' AND state = 'waiting'`},
		after:   func(r record) { r.as("KEY.head").signal("delivered") },
		want:    lineDone(" yes"),
		finally: record.wantLineInOrder,
	},
	{
		key: "behind-running", since: 2,
		stopped: func(r record) {
			r.worker("ordered-killed")
			r.lineUp("ordered-killed.long", "hang")
			r.awaitStored(`queue_entries WHERE key = 'KEY.b'`)
			r.awaitStored(`pending WHERE key = 'KEY.head' AND state = 'running'`)
			r.killWorker("ordered-killed")
		},
		stored:  []string{`queue_tracks WHERE ordering_key = 'KEY' AND state = 'taken'`},
		want:    lineDone(""),
		finally: record.wantLineInOrder,
	},
	{
		// The first message is with a worker that died, so the others are acked and have no place yet.
		key: "unplaced", since: 2,
		stopped: func(r record) {
			const name = "ordered-unplaced"
			r.worker(name)
			r.as("KEY-before").submitTo(name+".short", "")
			r.as("KEY-before").awaitStored(finished)
			r.stopWorker(name)
			r.lineUp(name+".short", "")
			durable, err := r.JS.Consumer(r.t.Context(), "TASKS", name)
			must(r.t, err)
			head, err := durable.Next(jetstream.FetchMaxWait(testenv.Timeout))
			must(r.t, err)
			r.worker(name)
			testenv.Eventually(r.t, "the others to be taken in", func() bool {
				must(r.t, head.InProgress())
				return r.exists(`queue_intake WHERE key = 'KEY.b'`)
			})
			r.stopWorker(name)
		},
		stored:  []string{`queue_intake WHERE ordering_key = 'KEY' HAVING count(*) = 4`},
		want:    append(lineDone(""), done("KEY-before")...),
		finally: record.wantLineInOrder,
	},
}
