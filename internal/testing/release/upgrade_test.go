//go:build deployment

package release_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// A kind is one kind of record that a release can leave behind. To test another, add
// it to a list in a kinds_*_test.go file. Its fields are in the order of their use, and
// only key and stored are required. In each text, KEY stands for the key.
type kind struct {
	key string
	// since and until are the first and the last format that have the kind, if not all do.
	since, until int

	// script, if set, is submitted as a task. Then before runs. Both have the release's
	// workers of the consumers "main" and, from format 2, "ordered".
	script string
	before func(r record)
	// stopped runs when those have stopped. A worker that it starts it must end.
	stopped func(r record)
	// stored has rows that must be in the release's tables by then. See [record.exists].
	stored []string
	// hasten has statements that bring forward a time in the release's tables, to $1.
	hasten []string

	// migrated runs after the migration, while the release's programs that are not listed
	// as copies still run. No fact may come of it.
	migrated func(r record)
	// after runs with this checkout's programs, whose handlers are mended.
	after func(r record)
	// want has all the kind's facts, from before the upgrade and after. Each must happen once.
	want []string
	// finally runs when they have, and when every task has been submitted again.
	finally func(r record)
}

func kindsOf(format int) []kind {
	all := slices.Concat([]kind{afterALoss}, taskKinds, effectKinds, waitKinds, queueKinds, messageKinds, requestKinds(), toolKinds, leftRunningKinds)
	return slices.DeleteFunc(all, func(k kind) bool { return format < k.since || k.until != 0 && format > k.until })
}

// upgradeTest is a site with a record of each kind that its release can store.
type upgradeTest struct {
	*site
	kinds []kind
}

func upgrade(t *testing.T, r release, old, current programs) {
	u := upgradeTest{newSite(t, r, old), kindsOf(r.format)}
	u.storeWhileRunning()
	u.wantRefusal(current)
	u.stopWorkers()
	u.each("stopped", func(k kind) func(record) { return k.stopped })
	u.wantRefusal(current) // A copy that was killed stays listed for a while.
	u.wantStored()
	u.passTime()

	said := u.succeed("owner", current.semel, "migrate")
	if !strings.Contains(said, fmt.Sprintf("from version %d to", r.format)) {
		t.Fatalf("migrate said %q", said)
	}
	u.wantReleaseLockedOut()
	u.succeed("owner", current.semel, "recover", "--no-rewind", "--yes") // The alarm of afterALoss would stop every call.

	u.startUpgraded(current)
	u.each("after", func(k kind) func(record) { return k.after })
	u.awaitFacts()
	u.submitAllAgain()
	u.each("finally", func(k kind) func(record) { return k.finally })
	u.wantNothingLeft()
	u.wantFacts("in the end", u.wanted())
}

// each runs one phase of every kind.
func (u upgradeTest) each(name string, phase func(k kind) func(record)) {
	for _, k := range u.kinds {
		if do := phase(k); do != nil {
			u.t.Log(time.Now().Format("15:04:05.0"), name, k.key) // A failure in a helper does not say whose it is.
			do(record{u.site, k.key})
		}
	}
}

func (u upgradeTest) storeWhileRunning() {
	u.worker("main")
	if u.format >= 2 {
		u.worker("ordered")
	}
	u.each("before", func(k kind) func(record) {
		if k.script != "" {
			record{u.site, k.key}.submit(k.script)
		}
		return k.before
	})
	for _, k := range u.kinds {
		if k.stopped == nil {
			for _, row := range k.stored {
				record{u.site, k.key}.awaitStored(row)
			}
		}
	}
}

func (u upgradeTest) stopWorkers() {
	for name := range u.workers {
		u.stopWorker(name)
	}
}

// wantRefusal is for a release that lists its copies, while one is listed.
func (u upgradeTest) wantRefusal(current programs) {
	if u.format < 2 {
		return
	}
	const schema = `SELECT ARRAY(SELECT concat_ws(' ', relname, relnatts, relacl) FROM pg_class WHERE relnamespace = 'semel'::regnamespace
		UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = 'semel'::regnamespace
		UNION ALL SELECT version::text FROM semel.migrations ORDER BY 1)`
	was := testenv.Value[[]string](u.Env, schema)
	u.fail("copies are still running", "owner", current.semel, "migrate")
	u.fail("copies are still running", "owner", current.app, "up")
	if is := testenv.Value[[]string](u.Env, schema); !slices.Equal(was, is) {
		u.t.Fatalf("a migration beside a live copy changed the schema from %q to %q", was, is)
	}
}

func (u upgradeTest) wantStored() {
	for _, k := range u.kinds {
		if len(k.stored) == 0 {
			u.t.Errorf("the kind %s does not say what it stores", k.key)
		}
		for _, row := range k.stored {
			if r := (record{u.site, k.key}); !r.exists(row) {
				u.t.Errorf("the release has not stored %s", r.expand(row))
			}
		}
	}
	// A table with no rows means that a kind is missing.
	for _, table := range testenv.Value[[]string](u.Env, `SELECT ARRAY(SELECT tablename::text FROM pg_tables WHERE schemaname = 'semel')`) {
		if u.Count(`SELECT count(*) FROM semel.`+table) == 0 {
			u.t.Errorf("the release has stored nothing in %s", table)
		}
	}
	if u.t.Failed() {
		u.t.FailNow()
	}
}

// passTime stands in for waits that a test cannot afford. What is hastened falls due
// when the new workers should be running, so that one which took it early would show.
func (u upgradeTest) passTime() {
	if u.format >= 2 {
		u.Exec(`UPDATE semel.copies SET alive_until = now() WHERE pid = ANY ($1)`, u.killed)
	}
	u.Exec(`UPDATE semel.pending SET due_at = now() WHERE state = 'retrying' AND reason = 'failed'`)
	u.due = time.Now().Add(10 * time.Second).Truncate(time.Second)
	for _, k := range u.kinds {
		for _, statement := range k.hasten {
			if u.Count(`WITH changed AS (`+record{u.site, k.key}.expand(statement)+` RETURNING 1) SELECT count(*) FROM changed`, u.due) == 0 {
				u.t.Fatalf("%s: no row to hasten: %s", k.key, statement)
			}
		}
	}
}

// wantReleaseLockedOut tries the release's programs on the new schema: those that were
// left running, and those that start now.
func (u upgradeTest) wantReleaseLockedOut() {
	was := u.facts()
	u.each("migrated", func(k kind) func(record) { return k.migrated })
	const why = "has a table called migrations that is not Semel's"
	u.fail(why, "semel_worker", u.programs.app, "worker", "main")
	u.fail(why, "owner", u.programs.app, "up")
	for _, command := range []string{"migrate", "relay", "status", "redrive --yes --all"} {
		u.fail(why, "owner", u.programs.semel, strings.Fields(command)...)
	}
	for name, running := range u.servers {
		if path, args := u.serverArgs(name); path == u.programs.semel {
			u.fail(why, "owner", path, args...)
		}
		u.stop(running.Process)
	}
	u.stopWorkers()
	u.wantFacts("while only the release's programs ran on the new schema", was)
}

func (u upgradeTest) startUpgraded(current programs) {
	for _, p := range u.started {
		p.Kill()
	}
	u.programs, u.upgraded, u.started, u.servers = current, true, nil, map[string]server{}
	u.succeed("semel_worker", current.app, "up")
	for name := range u.workers {
		u.worker(name)
	}
}

func (u upgradeTest) wanted() facts {
	wanted := facts{}
	for _, k := range u.kinds {
		for _, fact := range k.want {
			wanted[record{u.site, k.key}.expand(fact)]++
		}
	}
	return wanted
}

func (u upgradeTest) awaitFacts() {
	// If the wait fails, this names all that is missing.
	defer u.wantFacts("after the upgrade", u.wanted())
	testenv.Eventually(u.t, "every fact", func() bool {
		found := u.facts()
		return !slices.ContainsFunc(slices.Collect(maps.Keys(u.wanted())), func(fact string) bool { return found[fact] == 0 })
	})
}

func (u upgradeTest) wantFacts(when string, wanted facts) {
	u.t.Helper()
	found := u.facts()
	all := maps.Clone(found)
	maps.Copy(all, wanted)
	for _, fact := range slices.Sorted(maps.Keys(all)) {
		if found[fact] != wanted[fact] {
			u.t.Errorf("%s, %q had happened %d times, want %d", when, fact, found[fact], wanted[fact])
		}
	}
}

// submitAllAgain requires that every key is known, whichever release stored it.
func (u upgradeTest) submitAllAgain() {
	for _, task := range u.submitted {
		must(u.t, consumer.Submit(u.t.Context(), u.JS, task.subject, task.key, task.script))
	}
	for name := range u.workers {
		testenv.Eventually(u.t, name+" to take all its messages", func() bool {
			durable, err := u.JS.Consumer(u.t.Context(), "TASKS", name)
			must(u.t, err)
			return durable.CachedInfo().NumPending == 0 && durable.CachedInfo().NumAckPending == 0
		})
	}
}

func (u upgradeTest) wantNothingLeft() {
	operator := record{site: u.site}
	for _, list := range []string{"tasks", "effects", "messages"} {
		testenv.Eventually(u.t, "no unfinished "+list, func() bool {
			return strings.Contains(operator.operate("list "+list+" --json"), `"items": []`)
		})
	}
	operator.operate("status")
	u.stopWorkers()
	// A statement that fails is retried, so the work could finish in spite of it.
	for _, p := range u.started {
		for line := range strings.Lines(p.Output()) {
			if strings.Contains(line, "SQLSTATE 42") { // The class of missing privileges, tables and columns.
				u.t.Errorf("a program logged: %s", line)
			}
		}
	}
}
