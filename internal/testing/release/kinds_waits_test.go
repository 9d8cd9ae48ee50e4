//go:build deployment

package release_test

import (
	"slices"
	"time"

	"github.com/semel/semel"
)

// waiting is a task that has been looked at since it was parked, so that only its timer is left.
const waiting = `pending p WHERE key = 'KEY' AND state = 'waiting' AND NOT EXISTS (SELECT FROM semel.wakeups WHERE task = p.id AND NOT timer)`

// deadlineAt moves a wait's deadline, and its timer.
func deadlineAt(when string) []string {
	return []string{
		`UPDATE semel.waits SET deadline = ` + when + ` WHERE key = 'KEY'`,
		`UPDATE semel.wakeups SET due_at = ` + when + ` WHERE timer AND task = (SELECT id FROM semel.pending WHERE key = 'KEY')`,
	}
}

// child is the key of a task's nth child, as await.Start derives it.
func child(parent, n string) string {
	return semel.Identity{Key: parent}.Child("main", "start\n"+n).Key
}

func (r record) signal(receipt string) {
	r.t.Helper()
	r.wantIn(r.operate(`signal KEY go "yes"`), receipt)
}

func (r record) cancel(receipt string) {
	r.t.Helper()
	r.wantIn(r.operate("cancel KEY --yes --reason withdrawn"), receipt)
}

var waitKinds = []kind{
	{
		key: "sleeping", since: 2, script: "memo sleep",
		stored:  []string{waiting, `waits WHERE key = 'KEY' AND kind = 'sleep' AND deadline > now()`},
		hasten:  deadlineAt(`$1`),
		want:    done("KEY memo#1 slept", "call memo KEY"),
		finally: record.wantRowNotEarly,
	},
	{
		key: "overslept", since: 2, script: "sleep",
		stored: []string{waiting},
		hasten: deadlineAt(`$1::timestamptz - interval '1 day'`),
		want:   done("KEY slept"),
	},
	{
		key: "sleeping-on", since: 2, script: "sleep",
		stored: []string{waiting},
		hasten: deadlineAt(`$1::timestamptz + interval '1 day'`),
		after: func(r record) {
			r.as("sleeping").awaitFact("row KEY memo#1 slept")
			r.wantIn(r.operate("state KEY"), r.due.Add(24*time.Hour).UTC().Format(time.DateTime))
			r.cancel("delivered")
		},
		want: []string{"cancelled KEY"},
	},
	{
		key: "signal", since: 2, script: "emit-now:events.question signal:go",
		stored: []string{waiting, `waits WHERE key = 'KEY' AND kind = 'signal' AND deadline IS NULL`},
		after:  func(r record) { r.signal("delivered") },
		want:   done("KEY yes", "event KEY events.question"),
	},
	{
		key: "signal-in-time", since: 2, script: "signal-or-timeout:go",
		stored: []string{waiting, `waits WHERE key = 'KEY' AND kind = 'signal' AND deadline > now()`},
		after:  func(r record) { r.signal("delivered") },
		want:   done("KEY yes"),
	},
	{
		key: "signal-too-late", since: 2, script: "signal-or-timeout:go",
		stored: []string{waiting},
		hasten: append(deadlineAt(`$1`), `UPDATE semel.answers SET closes_at = $1 WHERE key = 'KEY'`),
		want:   done("KEY timeout"),
		finally: func(r record) {
			r.wantRowNotEarly()
			r.signal("late")
		},
	},
	{
		key: "first", since: 2, script: "first:go",
		stored:  []string{waiting, `waits WHERE key = 'KEY' AND kind = 'first'`},
		hasten:  deadlineAt(`$1`),
		want:    done("KEY winner-1"),
		finally: record.wantRowNotEarly,
	},
	{
		key: "signalled", since: 2, script: "signal:go",
		before:  func(r record) { r.awaitStored(waiting) },
		stopped: func(r record) { r.signal("delivered") },
		stored:  []string{`wakeups JOIN semel.pending ON id = task WHERE key = 'KEY' AND NOT timer`},
		want:    done("KEY yes"),
	},
	{
		key: "wait-ended", since: 2, script: "signal:go fail",
		before: func(r record) { r.operate(`signal KEY go "yes"`) },
		stored: []string{parked("retrying", "failed"), `waits WHERE key = 'KEY' AND ended_at IS NOT NULL`},
		want:   done("KEY yes"),
	},
	{
		key: "early-signal", since: 2,
		before: func(r record) { r.signal("stored") },
		stored: []string{`answers WHERE key = 'KEY' AND state = 'given'`, `receipts WHERE key = 'KEY'`},
		after: func(r record) {
			r.signal("duplicate")
			r.submit("signal:go")
		},
		want: done("KEY yes"),
	},
	{
		key: "early-cancel", since: 2,
		before: func(r record) {
			r.awaitStored(`roster WHERE consumers @> '{main,ordered}'`)
			r.cancel("stored")
		},
		stored: []string{`keys WHERE key = 'KEY' AND consumer = 'main' AND outcome = 'abandoned' AND finished_at IS NULL`},
		after: func(r record) {
			r.cancel("duplicate")
			r.submit("call:charge")
		},
		want:    []string{"cancelled KEY"},
		finally: func(r record) { r.wantIn(r.operate("state KEY"), "withdrawn") },
	},
	{
		key: "early-cancel-ordered", since: 2,
		before: func(r record) { r.cancel("stored") },
		stored: []string{`keys WHERE key = 'KEY' AND consumer = 'ordered' AND outcome = 'abandoned' AND finished_at IS NULL`},
		after:  func(r record) { r.submitTo("ordered.short", "") },
		want:   []string{"cancelled KEY"},
	},
	{
		key: "early-cancel-new-consumer", since: 2,
		before: func(r record) { r.cancel("stored") },
		stored: []string{`answers WHERE key = 'KEY' AND kind = 'cancel'`},
		after: func(r record) {
			r.worker("new")
			r.submitTo("new.short", "")
		},
		want: []string{"cancelled KEY"},
	},
	{
		// Its hook has run, and must not run again for a duplicate.
		key: "early-cancel-arrived", since: 2,
		before: func(r record) {
			r.cancel("stored")
			r.submit("call:charge")
		},
		stored: []string{`keys WHERE key = 'KEY' AND cancelled IS NOT NULL AND finished_at IS NOT NULL`},
		want:   []string{"cancelled KEY"},
	},
	{
		key: "cancelled", since: 2, script: "call:charge signal:go",
		before:  func(r record) { r.awaitStored(waiting) },
		stopped: func(r record) { r.cancel("delivered") },
		stored:  []string{`keys WHERE key = 'KEY' AND cancelled IS NOT NULL AND outcome IS NULL`},
		want:    []string{"call charge KEY", "call undo KEY", "cancelled KEY"},
	},
	{
		// One child is done, one is retrying, and one is still in the stream.
		key: "parent", since: 2, script: "children:main=memo,main=fail,idle=call:charge",
		stored: []string{
			`answers WHERE key = 'KEY' AND name = '0' AND state = 'given'`,
			`pending WHERE key = '` + child("parent", "1") + `' AND reason = 'failed'`,
			`outbox_sent WHERE key = '` + child("parent", "2") + `'`,
			waiting,
		},
		want: slices.Concat(done("KEY memo#1 charge#1"),
			done(child("parent", "0")+" memo#1", "call memo "+child("parent", "0")),
			done(child("parent", "1")),
			done(child("parent", "2")+" charge#1", "call charge "+child("parent", "2"))),
	},
	{
		// Another producer's task has the child's key, so the child is acked as a duplicate.
		// The release would notice that only when the parent's worker next looked.
		key: "parent-of-a-duplicate", since: 2,
		before: func(r record) {
			r.as(child(r.key, "0")).submitTo("ordered-late.long", "memo")
			r.submit("children:ordered-late=memo")
			r.awaitStored(`outbox_sent WHERE parent = 'KEY'`)
			r.awaitStored(waiting)
		},
		stopped: func(r record) {
			// Without order, the child might be the one that runs.
			r.worker("ordered-late")
			r.as(child(r.key, "0")).awaitStored(finished + ` AND duplicates = 1`)
			r.stopWorker("ordered-late")
		},
		stored: []string{waiting, `answers WHERE key = 'KEY' AND state = 'open'`},
		want: append(done("KEY memo#1"),
			done(child("parent-of-a-duplicate", "0")+" memo#1", "call memo "+child("parent-of-a-duplicate", "0"))...),
	},
	{
		key: "parent-cancelled", since: 2, script: "children:main=signal:go",
		stored: []string{waiting, `pending WHERE key = '` + child("parent-cancelled", "0") + `' AND state = 'waiting'`},
		after:  func(r record) { r.cancel("delivered") },
		want:   []string{"cancelled KEY", "cancelled " + child("parent-cancelled", "0")},
	},
}
