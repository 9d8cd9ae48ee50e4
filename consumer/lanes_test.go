package consumer

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
)

// stillLanes is lanes that start nothing by themselves, so that a test can ask
// what would run next. A route has each of the sizes.
func stillLanes(limit int, sizes ...int) (*lanes, []*route) {
	var routes []*route
	for _, size := range append(sizes, 1) { // The last is for tasks with no handler.
		routes = append(routes, &route{size: size})
	}
	l := new(lanes)
	l.open(limit, routes, nil)
	return l, routes
}

// arrive queues tasks that are written "key" or "scope/key". A key that starts
// with ! must run alone.
func arrive(l *lanes, r *route, tasks string) {
	limit := l.limit
	l.limit = 0
	for task := range strings.FieldsSeq(tasks) {
		d := &delivery{msg: new(nats.Msg)}
		d.Identity.Key = task
		if scope, key, scoped := strings.Cut(task, "/"); scoped {
			d.Identity.Scope, d.Identity.Key = scope, key
		}
		if strings.HasPrefix(d.Identity.Key, "!") {
			d.Deliveries = 100
		}
		l.add(r, d)
	}
	l.limit = limit
}

// started takes all the batches that can run, and lists their keys.
func started(l *lanes) string {
	var batches []string
	for r, batch := l.next(); r != nil; r, batch = l.next() {
		var keys []string
		for _, d := range batch {
			keys = append(keys, d.Identity.Key)
		}
		batches = append(batches, strings.Join(keys, " "))
	}
	return strings.Join(batches, " | ")
}

func TestWhatRunsNext(t *testing.T) {
	for name, c := range map[string]struct {
		limit, size int
		tasks, want string
	}{
		"single tasks fill the lanes, oldest first": {2, 1, "a b c", "a | b"},
		"a batch takes what waits, up to its size":  {8, 3, "a b c d", "a b c | d"},
		"a batch takes one lane":                    {1, 2, "a b c", "a b"},
		"three batches run at once":                 {8, 2, "a b c d e f g", "a b | c d | e f"},
		"a batch has one scope":                     {8, 4, "x/a y/b x/c y/d", "a c | b d"},
		"a suspect runs alone":                      {8, 4, "!a b c", "!a | b c"},
		"twins share a batch":                       {8, 4, "a a b", "a a b"},
		"a duplicate waits for its running batch":   {8, 2, "a b a c", "a b | c"},
	} {
		l, routes := stillLanes(c.limit, c.size)
		arrive(l, routes[0], c.tasks)
		if got := started(l); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestHandlersTakeTurns(t *testing.T) {
	l, routes := stillLanes(4, 1, 1)
	arrive(l, routes[0], "a b c d")
	arrive(l, routes[1], "x y z")
	if got, want := started(l), "x | a | y | b"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestHowMuchIsPulled(t *testing.T) {
	for name, c := range map[string]struct {
		limit, size int
		tasks       string
		finished    int
		paused      bool
		want        int
	}{
		"one for each free lane":            {limit: 4, size: 1, tasks: "a", want: 3},
		"none while slow tasks fill them":   {limit: 2, size: 1, tasks: "a b"},
		"as many more as just finished":     {limit: 2, size: 1, tasks: "a b", finished: 10, want: 10},
		"but no more than a bound":          {limit: 2, size: 1, tasks: "a b", finished: 9999, want: 256},
		"none until half of those are gone": {limit: 1, size: 1, tasks: "a b c", finished: 4},
		"four batches for an idle handler":  {limit: 8, size: 100, want: 408},
		"two batches for a single lane":     {limit: 1, size: 100, want: 201},
		"none while Postgres is away":       {limit: 4, size: 1, paused: true},
	} {
		l, routes := stillLanes(c.limit, c.size)
		arrive(l, routes[0], c.tasks)
		started(l)
		l.finished = c.finished
		l.pause(c.paused)
		if got := l.room(); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
