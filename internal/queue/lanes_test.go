package queue

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/task"
)

// stillLanes is lanes that start nothing by themselves, so that a test can ask
// what would run next. A route has each of the sizes.
func stillLanes(limit int, sizes ...int) (*lanes, []*Route) {
	var routes []*Route
	for _, size := range append(sizes, 1) { // The last is for tasks with no handler.
		routes = append(routes, &Route{Size: size, Handler: new(task.Handler)})
	}
	l := new(lanes)
	l.open(limit, routes, nil)
	return l, routes
}

// arrive queues tasks that are written "key" or "scope/key". A key that starts
// with ! must run alone.
func arrive(l *lanes, r *Route, tasks string) {
	limit := l.limit
	l.limit = 0
	for task := range strings.FieldsSeq(tasks) {
		d := &Delivery{Route: r}
		d.Identity.Key = task
		if scope, key, scoped := strings.Cut(task, "/"); scoped {
			d.Identity.Scope, d.Identity.Key = scope, key
		}
		if strings.HasPrefix(d.Identity.Key, "!") {
			d.Deliveries = 100
		}
		l.add(d)
	}
	l.limit = limit
}

// started takes all the batches that can run, and lists their keys.
func started(l *lanes) string {
	var batches []string
	for j := l.next(); j != nil; j = l.next() {
		var keys []string
		for _, d := range j.batch {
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
		"a scope waits for no other's batches":      {8, 4, "v/a w/b x/c y/d z/e", "a | b | c | d | e"},
		"a suspect runs alone":                      {8, 4, "!a b c", "!a | b c"},
		"copies of a task share a batch":            {8, 4, "a a b", "a a b"},
		"a duplicate waits for its running batch":   {8, 2, "a b a c", "a b | c"},
	} {
		l, routes := stillLanes(c.limit, c.size)
		arrive(l, routes[0], c.tasks)
		if got := started(l); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestHandlersAlternate(t *testing.T) {
	l, routes := stillLanes(4, 1, 1)
	arrive(l, routes[0], "a b c d")
	arrive(l, routes[1], "x y z")
	if got, want := started(l), "a | x | b | y"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAQuickHandlerKeepsItsShareOfTheLanesBesideASlowOne(t *testing.T) {
	l, routes := stillLanes(4, 1, 1)
	slow, quick := routes[0], routes[1]
	arrive(l, slow, "a b c d e f")
	arrive(l, quick, "u v w x y z")
	var running []*job
	for j := l.next(); j != nil; j = l.next() {
		running = append(running, j)
	}
	last := running[slices.IndexFunc(running, func(j *job) bool { return j.batch[0].Route == quick })]
	for _, want := range []string{"w", "x", "y", "z", "c"} {
		last = l.done(last, 0)
		if got := last.batch[0].Identity.Key; got != want {
			t.Fatalf("the quick handler's lane went to %s, want %s", got, want)
		}
	}
}

func TestHandlersAlternateAtOneLane(t *testing.T) {
	l, routes := stillLanes(1, 1, 1)
	arrive(l, routes[0], "a b")
	arrive(l, routes[1], "x y")
	var got []string
	for j := l.next(); j != nil; j = l.done(j, 0) {
		got = append(got, j.batch[0].Identity.Key)
	}
	if want := []string{"a", "x", "b", "y"}; !slices.Equal(got, want) {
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
		l.finished = throughput{windowStart: time.Now().Add(time.Hour), current: c.finished}
		l.pause(c.paused)
		if got := l.demand().Tasks; got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestSlowCallsSpreadAGroupOverTheLanes(t *testing.T) {
	for name, c := range map[string]struct {
		calls []time.Duration
		want  string
	}{
		"Postgres is near":        {[]time.Duration{50 * time.Microsecond}, "a b c d e f g h"},
		"the processors are busy": {[]time.Duration{50 * time.Microsecond, time.Second, time.Second, time.Second}, "a b c d e f g h"},
		"Postgres is far":         {[]time.Duration{2 * time.Millisecond}, "a b | c d | e f | g h"},
	} {
		l, routes := stillLanes(4, 256)
		for i := range 500 {
			l.backlogs[0].calls.observe(c.calls[i%len(c.calls)])
		}
		arrive(l, routes[0], "a b c d e f g h")
		if got := started(l); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestHeadersCountAsBytes(t *testing.T) {
	l, routes := stillLanes(0, 1000)
	header := nats.Header{"Note": {strings.Repeat("x", 60<<10)}}
	for range 300 {
		d := &Delivery{Route: routes[0]}
		d.Message.Header = header
		l.add(d)
	}
	l.limit = 1
	if got := l.demand().Tasks; got != 0 {
		t.Errorf("%d more are pulled with 18 MB waiting", got)
	}
	if got := len(l.next().batch); got*60<<10 > MaxBytes {
		t.Errorf("a batch has %d tasks of 60 KiB", got)
	}
}

func TestIdleWorkerWithSlowHandlersPullsOnlyForItsLanes(t *testing.T) {
	l, routes := stillLanes(8, 256, 1)
	arrive(l, routes[0], "a")
	j := l.next()
	if got := l.demand(); got.Tasks < 256 || !got.Brief {
		t.Errorf("while a group runs: got %+v, want a brief pull for more groups", got)
	}
	l.done(j, quick)
	if got, want := l.demand(), (broker.Demand{Tasks: 8}); got != want {
		t.Errorf("afterwards: got %+v, want %+v", got, want)
	}
}

func TestOneLaneGoesToDueAndFreshTasksAlternately(t *testing.T) {
	l, routes := stillLanes(1, 1)
	arrive(l, routes[0], "a b")
	l.reserve(true, 1)
	l.due.backedUp = true // As startReserved leaves it, whose task would run.
	fresh := l.done(new(job), quick)
	if fresh == nil {
		t.Fatal("a due task was not followed by a fresh one")
	}
	if l.done(fresh, quick) != nil {
		t.Error("a fresh task was not followed by a due one")
	}
}

func TestOnlyTheBytesOfBatchesStopThePulls(t *testing.T) {
	for size, wantPull := range map[int]bool{1: true, 8: false} {
		l, routes := stillLanes(0, size, 8)
		large := &Delivery{Route: routes[0]}
		large.Message.Payload = make([]byte, maxBatchedBytes)
		l.add(large)
		arrive(l, routes[1], "small")
		l.limit = 100
		started(l)
		if got := l.demand().Tasks > 0; got != wantPull {
			t.Errorf("with a large task in a batch of up to %d, pulling is %t", size, got)
		}
	}
}
