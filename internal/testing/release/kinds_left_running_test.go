//go:build deployment

package release_test

import (
	"regexp"
	"slices"
	"strings"

	"github.com/semel/semel/internal/testing/testenv"
)

// leftRunning is a use of a program that the migration does not know of. The release's
// program serves KEY-before, so that its connections and statements are in use. After
// the migration it must fail to serve KEY, which this checkout's then does as new work.
func leftRunning(key string, since int, use func(r record) string, served, refused, stored string, want ...string) kind {
	k := kind{
		key: "left-running-" + key, since: since,
		before:   func(r record) { r.wantIn(use(r.as("KEY-before")), served) },
		stored:   []string{stored},
		migrated: func(r record) { r.wantIn(use(r), refused) },
		after:    func(r record) { r.wantIn(use(r), served) },
	}
	for _, fact := range want {
		k.want = append(k.want, fact, strings.ReplaceAll(fact, "KEY", "KEY-before"))
	}
	return k
}

func atDoor(path string) func(record) string { return func(r record) string { return r.door(path) } }

const (
	noTable = "does not exist"

	keyBefore    = `keys WHERE key = 'KEY-before'`
	answerBefore = `answers WHERE key = 'KEY-before'`
)

var leftRunningKinds = []kind{
	leftRunning("proxy", 1, func(r record) string { return r.ask("proxy", "charge", request{}) },
		"200 charge#1", "503", keyBefore, "call charge KEY"),
	leftRunning("middleware", 1, func(r record) string { return r.ask("middleware", "charge", request{}) },
		"200 charge#1", "503", keyBefore, "call charge KEY", "row KEY"),
	leftRunning("gateway", 2, func(r record) string { return r.tool("mail", nil) },
		"mail#1", "semel/problem:unavailable", `tool_requests`, "call mail KEY"),
	leftRunning("dedupe", 1, atDoor("dedupe/a"), "200", noTable, keyBefore, "row KEY"),
	leftRunning("claim", 1, atDoor("claim/"), "200", noTable, keyBefore, "row KEY"),
	leftRunning("ledger", 1, atDoor("ledger/charge"), "200 charge#1", noTable, `effects WHERE key = 'KEY-before'`, "call charge KEY"),
	leftRunning("producer", 1, atDoor("enqueue/events.enqueued"), "200", noTable, `outbox_sent WHERE key = 'KEY-before'`, done("KEY")...),
	// If the release had stored either, this checkout's receipt would be "duplicate".
	leftRunning("signaller", 2, atDoor("signal/go"), "200 stored", noTable, answerBefore),
	leftRunning("canceller", 2, atDoor("cancel/"), "200 stored", noTable, answerBefore),
	{
		// Format 1 has no list of copies. This worker's relay runs too.
		key: "left-running-worker", until: 1,
		stopped: func(r record) {
			r.worker("forgotten")
			r.as("KEY-before").submitTo("forgotten.long", "call:charge")
			r.awaitStored(`outbox_sent WHERE parent = 'KEY-before'`)
		},
		stored: []string{keyBefore},
		migrated: func(r record) {
			r.submitTo("forgotten.long", "call:charge")
			r.as("KEY-short").submitTo("forgotten.short", "")
			for _, failure := range []string{"Postgres is failing", "the relay is failing"} {
				logged := regexp.MustCompile(failure + ".*" + noTable)
				testenv.Eventually(r.t, logged.String(), func() bool { return logged.MatchString(r.worker("forgotten").Output()) })
			}
		},
		want: slices.Concat(done("KEY-before charge#1", "call charge KEY-before"), done("KEY charge#1", "call charge KEY"), done("KEY-short")),
	},
}
