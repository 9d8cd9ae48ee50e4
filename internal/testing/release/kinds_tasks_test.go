//go:build deployment

package release_test

import (
	"context"
	"errors"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// duplicate submits the task again, and returns the answer.
func (r record) duplicate(handler, script string) (string, error) {
	ctx, cancel := context.WithTimeout(r.t.Context(), testenv.Timeout)
	defer cancel()
	return consumer.SubmitAndWait[string](ctx, r.JS, "tasks."+handler, r.key, script)
}

func (r record) wantDuplicateRefused(script string, want error) {
	r.t.Helper()
	if _, err := r.duplicate("main.long", script); !errors.Is(err, want) {
		r.t.Errorf("%s: a duplicate got %v, want %v", r.key, err, want)
	}
}

var taskKinds = []kind{
	{
		key: "finished", script: "memo call:charge",
		stored: []string{finished + ` AND result IS NOT NULL`, `outbox_sent WHERE parent = 'KEY'`},
		after: func(r record) {
			result, err := r.duplicate("main.long", "memo call:charge")
			must(r.t, err)
			r.wantIn(result, "memo#1 charge#1")
			r.wantIn(r.operate("inspect KEY"), "events.finished")
			r.wantDuplicateRefused("other content", semel.ErrConflict)
			r.operate("discard --yes --key KEY --state conflict")
		},
		want: done("KEY memo#1 charge#1", "call memo KEY", "call charge KEY"),
	},
	{
		key:    "finished-short",
		before: func(r record) { r.submitTo("main.short", "") },
		stored: []string{finished},
		want:   done("KEY"),
	},
	{
		key:     "in-the-stream",
		stopped: func(r record) { r.submit("call:charge") },
		stored:  []string{`consumers WHERE name = 'main' AND NOT EXISTS (SELECT FROM semel.keys WHERE key = 'KEY')`},
		want:    done("KEY charge#1", "call charge KEY"),
	},
	{
		key: "retrying", script: "memo call:charge fail",
		stored: []string{parked("retrying", "failed"), `attempts WHERE key = 'KEY'`, `memos WHERE key = 'KEY'`, `effects WHERE key = 'KEY' AND state = 'done'`},
		want:   done("KEY memo#1 charge#1", "call memo KEY", "call charge KEY"),
	},
	{
		key:    "retrying-short",
		before: func(r record) { r.submitTo("main.short", "fail") },
		stored: []string{parked("retrying", "failed")},
		want:   done("KEY"),
	},
	{
		key: "snoozed", script: "snooze",
		stored:  []string{parked("retrying", "snoozed")},
		hasten:  []string{`UPDATE semel.pending SET due_at = $1 WHERE key = 'KEY'`},
		want:    done("KEY"),
		finally: record.wantRowNotEarly,
	},
	{
		key:    "no-handler",
		before: func(r record) { r.submitTo("main.new", "") },
		stored: []string{parked("retrying", "no_handler") + ` AND aside`},
		hasten: []string{`UPDATE semel.pending SET due_at = $1 WHERE key = 'KEY'`},
		want:   done("KEY"),
	},
	{
		key: "running",
		stopped: func(r record) {
			r.worker("killed")
			r.submitTo("killed.long", "memo hang")
			r.awaitStored(`memos WHERE key = 'KEY'`)
			r.killWorker("killed")
		},
		stored: []string{`pending WHERE key = 'KEY' AND state = 'running'`},
		want:   done("KEY memo#1", "call memo KEY"),
	},
	{
		key: "dead", script: "call:charge die",
		stored: []string{parked("dead", "permanent")},
		after: func(r record) {
			r.awaitParked("dead", "permanent")
			r.operate("redrive --yes --key KEY")
		},
		want: done("KEY charge#1", "call charge KEY"),
	},
	{
		key: "no-key",
		before: func(r record) {
			_, err := r.JS.Publish(r.t.Context(), "tasks.main.short", []byte(`"a task with no key"`))
			must(r.t, err)
		},
		stored: []string{`pending WHERE aside AND state = 'dead' AND reason = 'no_key'`},
		after:  func(r record) { r.operate("discard --yes --reason no_key") },
	},
	{
		key: "conflict", script: "memo",
		before: func(r record) {
			r.awaitStored(finished)
			r.wantDuplicateRefused("call:charge", semel.ErrConflict)
		},
		stored: []string{parked("conflict", "conflict") + ` AND aside`},
		after: func(r record) {
			r.wantIn(r.operate("list tasks --json --key KEY --state conflict"), "call:charge")
			r.operate("discard --yes --key KEY --state conflict")
		},
		want: done("KEY memo#1", "call memo KEY"),
	},
	{
		key: "abandoned", script: "call:charge abandon",
		stored: []string{`keys WHERE key = 'KEY' AND outcome = 'abandoned'`, `effects WHERE key = 'KEY' AND state = 'undone'`},
		after:  func(r record) { r.wantDuplicateRefused("call:charge abandon", semel.ErrGivenUp) },
		want:   []string{"call charge KEY", "call undo KEY"},
	},
	{
		key: "abandoning", script: "call:charge die",
		before:  func(r record) { r.awaitStored(parked("dead", "permanent")) },
		stopped: func(r record) { r.operate("abandon --yes --key KEY --note unwanted") },
		stored:  []string{`pending WHERE key = 'KEY' AND abandoning`, `audit WHERE key = 'KEY'`},
		after:   func(r record) { r.wantIn(r.operate("list audit --json --key KEY"), "unwanted") },
		want:    []string{"call charge KEY", "call undo KEY"},
	},
	{
		key: "discarded", until: 1, script: "die",
		before: func(r record) {
			r.awaitStored(parked("dead", "permanent"))
			r.operate("discard --yes --key KEY")
		},
		stored: []string{`keys WHERE key = 'KEY' AND outcome = 'discarded'`},
		after:  func(r record) { r.wantDuplicateRefused("die", semel.ErrGivenUp) },
	},
	{
		key: "discarding", since: 2, script: "die",
		before:  func(r record) { r.awaitStored(parked("dead", "permanent")) },
		stopped: func(r record) { r.operate("discard --yes --key KEY") },
		stored:  []string{`pending WHERE key = 'KEY' AND discarding`},
		want:    []string{"discarded KEY"},
	},
	{
		key: "handed-off", script: "call:charge handoff:idle",
		before: func(r record) { r.workers["idle"] = nil },
		stored: []string{finished, `outbox_sent WHERE key = 'KEY' AND hop <> ''`},
		// Both hops commit, and they share the call.
		want: append(done("KEY charge#1", "call charge KEY"), done("KEY charge#1")...),
	},
	{
		key: "erased", since: 2, script: "memo call:charge",
		before: func(r record) {
			r.awaitStored(`outbox_sent WHERE parent = 'KEY'`)
			r.succeed("owner", r.programs.semel, "erase", "--yes", "--key", r.key)
		},
		stored: []string{finished + ` AND result = '(erased by Semel)'`},
		after:  func(r record) { r.wantDuplicateRefused("memo call:charge", semel.ErrErased) },
		want:   done("KEY memo#1 charge#1", "call memo KEY", "call charge KEY"),
	},
	{
		// An inbox purges the key of a worker that is away, while a duplicate waits in the stream.
		key: "purged", since: 2,
		stopped: func(r record) {
			r.worker("away")
			for range 2 {
				must(r.t, consumer.Submit(r.t.Context(), r.JS, "tasks.away.short", r.key, ""))
				r.awaitStored(`outbox_sent WHERE parent = 'KEY'`)
				r.stopWorker("away")
			}
			r.Exec(`UPDATE semel.consumers SET seen_at = now() - retention WHERE name = 'away';
				UPDATE semel.keys SET last_seen = now() - interval '1 hour' WHERE consumer = 'away'`)
			r.wantIn(r.as("KEY-beside").door("dedupe-away/"), "200")
			r.awaitStored(`consumers WHERE return_watermark IS NOT NULL`)
		},
		stored: []string{`consumers WHERE name = 'away' AND return_watermark > watermark AND NOT EXISTS (SELECT FROM semel.keys WHERE key = 'KEY')`},
		after: func(r record) {
			r.awaitParked("held", "too_old")
			r.operate("discard --yes --key KEY")
		},
		want: done("KEY", "discarded KEY", "row KEY-beside"),
	},
	{
		key: "failed-purge", since: 2,
		stopped: func(r record) {
			r.Exec(`REVOKE DELETE ON semel.activity FROM semel_worker`)
			r.worker("unpurged")
			r.awaitStored(`purge_failures WHERE name = 'consumer unpurged'`)
			r.stopWorker("unpurged")
			r.Exec(`GRANT DELETE ON semel.activity TO semel_worker`)
		},
		stored: []string{`purge_failures WHERE name = 'consumer unpurged'`},
	},
}
