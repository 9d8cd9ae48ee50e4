package progress_test

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/progress"
	"github.com/semel/semel/tasks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type (
	job     = consumer.LongTask[int]
	handler = func(ctx context.Context, task *job) (string, error)
)

var must = testenv.Must

// rig is a migrated database with the stream TASKS.
type rig struct {
	*testenv.Env
	t     *testing.T
	tasks *tasks.Client
}

func newRig(t *testing.T) *rig {
	t.Helper()
	t.Parallel()
	r := &rig{Env: testenv.NewMigrated(t), t: t}
	r.Stream("TASKS", "tasks.>")
	r.tasks = r.newClient()
	return r
}

func (r *rig) newClient() *tasks.Client {
	client, err := tasks.New(tasks.Config{Pool: r.Pool})
	must(r.t, err)
	return client
}

// worker has handle for tasks.job.
func (r *rig) worker(handle handler, edits ...func(*consumer.Config)) *consumer.Worker {
	cfg := consumer.Config{Pool: r.Pool, JetStream: r.JS, Stream: "TASKS", Name: "jobs", Logger: testenv.Logger(r.t), MinBackoff: time.Millisecond}
	for _, edit := range edits {
		edit(&cfg)
	}
	w, err := consumer.New(cfg)
	must(r.t, err)
	consumer.HandleLong(w, "tasks.job", handle)
	return w
}

func (r *rig) run(w *consumer.Worker) (stop func()) {
	stop = r.Go(context.Background(), w.Run)
	testenv.Eventually(r.t, "the worker is running", func() bool { return w.Health() == nil })
	return stop
}

// start runs handle for the key "k".
func (r *rig) start(handle handler) {
	r.run(r.worker(handle))
	r.submit("k")
}

func (r *rig) submit(key string) {
	must(r.t, consumer.Submit(r.t.Context(), r.JS, "tasks.job", key, 0))
}

func (r *rig) send(id, text string) {
	_, err := r.tasks.Send(r.t.Context(), nil, "k", "chat", id, text)
	must(r.t, err)
}

// say writes each word as an event.
func say(ctx context.Context, stream, words string) error {
	for word := range strings.FieldsSeq(words) {
		if err := progress.Write(ctx, stream, word); err != nil {
			return err
		}
	}
	return nil
}

// gate holds a handler until the test has seen enough.
type gate chan struct{}

func (g gate) pass(ctx context.Context) {
	select {
	case <-g:
	case <-ctx.Done():
	}
}

// page is what a reader shows. Each of its reads is a new connection to another server.
type page struct {
	r       *rig
	ctx     context.Context
	key, id string
	streams map[string][]string
	state   tasks.State
	ended   bool
	// resets has those that have cut something, and events counts the events of progress.
	resets []string
	events int
}

func (r *rig) open(key string) *page {
	return &page{r: r, ctx: r.t.Context(), key: key, streams: map[string][]string{}}
}

func (p *page) readUntil(enough func() bool) *page {
	p.r.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, 3*testenv.Timeout) // One test reads 16 MiB, also under the race detector.
	defer cancel()
	for event, err := range p.r.newClient().Follow(ctx, p.key, p.id) {
		if err != nil {
			p.r.t.Fatalf("with %.200q and the state %+v: %v", p.text(), p.state, err)
		}
		if p.apply(event); enough() {
			return p
		}
	}
	p.r.t.Fatalf("the task has ended, with %.200q and the state %+v", p.text(), p.state)
	return p
}

func (p *page) apply(event tasks.Event) {
	list := p.streams[event.Stream]
	switch p.id = event.ID; {
	case event.State != nil:
		p.state, p.ended = *event.State, event.Kind == tasks.EventResult
	case event.Kind == tasks.EventReset && event.Stream == "":
		p.streams, p.resets = map[string][]string{}, append(p.resets, "all")
	case event.Index > len(list) || event.Kind == tasks.EventProgress && event.Index < len(list):
		p.r.t.Errorf("got a %s at %d of %s, which has %d events", event.Kind, event.Index, event.Stream, len(list))
	case event.Kind == tasks.EventProgress:
		word := string(event.Value)
		_ = json.Unmarshal(event.Value, &word) // What is no string stays JSON.
		p.streams[event.Stream] = append(list, word)
		p.events++
	case event.Index < len(list):
		p.streams[event.Stream], p.resets = list[:event.Index], append(p.resets, fmt.Sprint(event.Stream, " ", event.Index))
	}
}

func (p *page) text() string {
	var all []string
	for _, name := range slices.Sorted(maps.Keys(p.streams)) {
		if len(p.streams[name]) > 0 {
			all = append(all, name+": "+strings.Join(p.streams[name], " "))
		}
	}
	return strings.Join(all, "; ")
}

func (p *page) readText(want string) *page {
	p.r.t.Helper()
	return p.readUntil(func() bool { return p.text() == want })
}

func (p *page) readToEnd() *page {
	p.r.t.Helper()
	p.ended = false
	return p.readUntil(func() bool { return p.ended })
}

func (p *page) readToWait(name string) *page {
	p.r.t.Helper()
	return p.readUntil(func() bool { return p.state.Phase == tasks.Waiting && p.state.Waits[0].Name == name })
}

func (p *page) want(text string, resets ...string) {
	p.r.t.Helper()
	if p.text() != text || !slices.Equal(p.resets, resets) {
		p.r.t.Errorf("the reader has %q after the resets %q, want %q after %q", p.text(), p.resets, text, resets)
	}
}
