//go:build deployment

package release_test

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// A record is the site as one kind sees it. In all that its methods are given, KEY
// stands for the kind's key.
type record struct {
	*site
	key string
}

// as is for a kind that needs a second key.
func (r record) as(key string) record { return record{r.site, r.expand(key)} }

func (r record) expand(text string) string { return strings.ReplaceAll(text, "KEY", r.key) }

type submission struct{ subject, key, script string }

// submit sends a task for the long handler of the consumer "main". testdata/app has
// the steps that a script can name.
func (r record) submit(script string) { r.submitTo("main.long", script) }

// submitTo takes a consumer and one of its handlers.
func (r record) submitTo(handler, script string) {
	r.t.Helper()
	task := submission{"tasks." + handler, r.key, r.expand(script)}
	must(r.t, consumer.Submit(r.t.Context(), r.JS, task.subject, task.key, task.script))
	r.submitted = append(r.submitted, task)
}

// operate runs the command as an operator.
func (r record) operate(args string) string {
	r.t.Helper()
	return r.succeed("semel_operator", r.programs.semel, strings.Fields(r.expand(args))...)
}

// exists takes a table of the release's schema and a condition, as in "keys WHERE key = 'KEY'".
func (r record) exists(row string) bool {
	r.t.Helper()
	return testenv.Value[bool](r.Env, `SELECT EXISTS (SELECT FROM semel.`+r.expand(row)+`)`)
}

// awaitStored waits for a row, which it takes as exists does.
func (r record) awaitStored(row string) {
	r.t.Helper()
	testenv.Eventually(r.t, r.expand(row), func() bool { return r.exists(row) })
}

func (r record) awaitFact(fact string) {
	r.t.Helper()
	testenv.Eventually(r.t, r.expand(fact), func() bool { return r.facts()[r.expand(fact)] > 0 })
}

// awaitParked waits for the operator's list to show the task so.
func (r record) awaitParked(state, reason string) {
	r.t.Helper()
	testenv.Eventually(r.t, r.key+" to be "+state+" as "+reason, func() bool {
		var list struct{ Items []json.RawMessage }
		must(r.t, json.Unmarshal([]byte(r.operate("list tasks --json --key KEY --state "+state+" --reason "+reason)), &list))
		return len(list.Items) == 1
	})
}

// wantIn requires that an answer has some text in it.
func (r record) wantIn(answer, want string) {
	r.t.Helper()
	if !strings.Contains(answer, r.expand(want)) {
		r.t.Errorf("%s: got %q, want %q in it", r.key, answer, r.expand(want))
	}
}

// wantInOrder requires that those of the found facts which are wanted came in that order.
func (r record) wantInOrder(found []string, want ...string) {
	r.t.Helper()
	want = strings.Split(r.expand(strings.Join(want, "\n")), "\n")
	found = slices.DeleteFunc(found, func(fact string) bool { return !slices.Contains(want, fact) })
	if !slices.Equal(found, want) {
		r.t.Errorf("%s: got the order %q, want %q", r.key, found, want)
	}
}

// wantRowNotEarly requires that the task did not finish before it was due.
func (r record) wantRowNotEarly() {
	r.t.Helper()
	if r.Count(`SELECT count(*) FROM facts WHERE split_part(fact, ' ', 2) = $1 AND at >= $2`, r.key, r.due) != 1 {
		r.t.Errorf("%s finished before it was due", r.key)
	}
}

// The rows that most kinds leave in a release's tables.

const finished = `keys WHERE key = 'KEY' AND outcome = 'done'`

func parked(state, reason string) string {
	return `pending WHERE key = 'KEY' AND state = '` + state + `' AND reason = '` + reason + `'`
}

// done gives the facts of a task that has committed, from its key and its result, and
// adds the others.
func done(keyAndResult string, others ...string) []string {
	return append([]string{"row " + keyAndResult, "event " + keyAndResult}, others...)
}
