package main

import (
	"encoding/xml"
	"flag"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/bench/internal/job"
)

// TestMain lets the test binary stand in for the command as a worker process.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == workerCommand {
		os.Exit(exitCode(os.Args[1:]))
	}
	_ = flag.Set("test.parallel", "3") // A trial waits for half of its time.
	m.Run()
}

func testRig(t *testing.T) *rig {
	t.Helper()
	r, err := newRig(t.Context(), "", nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := r.close(); err != nil {
			t.Error(err)
		}
	})
	return r
}

func TestEveryContenderIsCounted(t *testing.T) {
	t.Parallel()
	r, all := testRig(t), contenders()
	const n = 1 + fewest + 50 // the warm-up and the backlog
	special := map[string]tally{
		"unprotected":  {rows: n + 5, distinctRows: n, events: n + 5, distinctEvents: n},
		"nats":         {events: n + 5, distinctEvents: n},
		"baseline-hot": {rows: n, distinctRows: n, events: n, distinctEvents: n, sold: n},
		"semel-hot":    {rows: n, distinctRows: n, events: n, distinctEvents: n, sold: n},
		"dbos-long":    {events: n, distinctEvents: n},
		"semel-long":   {events: n, distinctEvents: n},
		"dbos-agent":   {events: n, distinctEvents: n},
		"semel-agent":  {events: n, distinctEvents: n},
	}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		c := all[name]
		c.Concurrency, c.Turns = min(c.Concurrency, 4), min(c.Turns, 2)
		got, err := r.tryFresh(t.Context(), c, func(run *trial) (result, error) { return run.drain(t.Context(), backlogOf(50)) })
		want, ok := special[name]
		if !ok {
			want = tally{rows: n, distinctRows: n, events: n, distinctEvents: n}
		}
		if err != nil || got.tally != want {
			t.Errorf("%s: got %+v and error %v, want %+v", name, got.tally, err, want)
		}
	}
}

func TestWrongCountFailsTheRun(t *testing.T) {
	t.Parallel()
	r, c := testRig(t), contenders()["baseline"]
	c.Concurrency = 2
	sql := func(statement string) func(*trial) error {
		return func(run *trial) error {
			_, err := run.db.Exec(t.Context(), statement)
			return err
		}
	}
	for name, spoil := range map[string]func(*trial) error{
		"lost row":                  sql(`DELETE FROM orders WHERE order_id = 'o1'`),
		"doubled row":               sql(`INSERT INTO orders SELECT * FROM orders WHERE order_id = 'o1'`),
		"one row lost, one doubled": sql(`UPDATE orders SET order_id = 'o2' WHERE order_id = 'o1'`),
		"lost event":                func(run *trial) error { return run.events.DeleteMsg(t.Context(), 1) },
		"doubled event": func(run *trial) error {
			_, err := run.js.Publish(t.Context(), job.EventSubject, []byte(`{"order_id":"o1"}`))
			return err
		},
	} {
		_, err := r.tryFresh(t.Context(), c, func(run *trial) (result, error) { return result{}, spoil(run) })
		if err == nil || !strings.Contains(err.Error(), "wrong count") {
			t.Errorf("%s: got %v, want a wrong count", name, err)
		}
	}
}

func TestReportHasEveryMeasurement(t *testing.T) {
	t.Parallel()
	var names []string
	for _, m := range measurements() {
		names = append(names, m.name)
	}
	t.Run("first part", func(t *testing.T) {
		t.Parallel()
		path := filepath.Join(t.TempDir(), "chart.svg")
		wantSections(t, names[:len(names)*2/3], "-chart", path)
		wantChart(t, path)
	})
	t.Run("second part", func(t *testing.T) {
		t.Parallel()
		wantSections(t, names[len(names)*2/3:])
	})
}

// wantSections runs the named measurements on small loads.
func wantSections(t *testing.T, names []string, flags ...string) {
	var out strings.Builder
	args := strings.Fields("-contenders baseline,semel-group,semel-hot,semel-long,semel-agent,inline-batch -rounds 1 -sweep=false -orders 100 -duration 100ms -keys 5000 -parked 500 -only")
	if err := run(t.Context(), slices.Concat(args, []string{strings.Join(names, ",")}, flags), &out, t.Output()); err != nil {
		t.Fatal(err)
	}
	if got := strings.Count(out.String(), "\n## "); got != len(names) {
		t.Errorf("got %d sections, want %d:\n%s", got, len(names), &out)
	}
}

func wantChart(t *testing.T, path string) {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var svg struct {
		Text []string `xml:"text"`
	}
	if err := xml.Unmarshal(data, &svg); err != nil || !slices.Contains(svg.Text, "Semel, group commit") {
		t.Errorf("the chart has %q and error %v", svg.Text, err)
	}
}

func TestBadFlagsAreRefused(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"-only speed":                    `unknown name "speed"`,
		"-contenders baseline,kafka":     `unknown name "kafka"`,
		"-concurrency river=0":           "positive number",
		"-concurrency semel-group=4":     "set inline-group",
		"-postgres-set fsync":            "name=value",
		"-rounds 0":                      "must be positive",
		"-only hot -contenders river":    "none of these contenders",
		"-only latency -chart chart.svg": "needs the throughput",
	} {
		if _, err := parseOptions(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}

func TestQuantile(t *testing.T) {
	t.Parallel()
	s := sample{40, 10, 30, 20}
	if got := []float64{s.quantile(0), s.median(), s.quantile(1), sample{7}.quantile(0.99)}; !slices.Equal(got, []float64{10, 25, 40, 7}) {
		t.Errorf("got %v", got)
	}
}
