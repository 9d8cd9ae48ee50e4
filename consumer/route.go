package consumer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/telemetry"
)

func (w *Worker) add(pattern string, s *settings, size int, h *task.Handler) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.started {
		panic("semel: a handler for " + pattern + " was registered after Run")
	}
	s.refuse(slices.Contains(w.patterns(), pattern), "it is registered twice")
	s.refuse(len(w.cfg.Subjects) > 0 && !subject.AnyCovers(w.cfg.Subjects, pattern), "Config.Subjects does not cover it")
	_, ownForm := s.codec.(CanonicalCodec)
	w.contentRules = append(w.contentRules, task.ContentRule{Pattern: pattern, Fields: s.fields, OwnForm: ownForm})
	if err := cmp.Or(subject.CheckPattern(pattern), s.invalid); err != nil {
		w.invalid = append(w.invalid, fmt.Errorf("semel: handler for %q: %w", pattern, err))
		return
	}
	h.Route, h.Timeout = pattern, s.timeout
	route := &queue.Route{Pattern: pattern, Fingerprint: s.fingerprint, Handler: h, Size: max(size, 1), PerScope: s.perScope}
	if w.engine.Pipelines(h) { // Each waits for the disk once for every task, so it takes all the connections to keep Postgres busy.
		route.Size, route.Pipelines = task.PipelineSize, max(int(w.cfg.Pool.Stat().MaxConns())-1, 1)
	}
	w.routes = append(w.routes, route)
}

var errRunTwice = errors.New("semel: Run may be called once; make a new Worker")

// seal ends registration.
func (w *Worker) seal() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.started:
		return errRunTwice
	case len(w.routes)+len(w.invalid) == 0:
		return errors.New("semel: the worker has no handler")
	}
	w.started = true
	slices.SortFunc(w.routes, func(a, b *queue.Route) int { return subject.Compare(a.Pattern, b.Pattern) })
	return errors.Join(w.invalid...)
}

func (w *Worker) patterns() []string { return queue.Patterns(w.routes) }

// routeOf gives a task its identity, if it has none yet, and finds its handler. If
// either is missing, it marks the task as refused and returns nil.
func (w *Worker) routeOf(t *task.Arrival) *queue.Route {
	if t.Refused() {
		return nil
	}
	if t.Identity.Key == "" {
		var err error
		t.Identity, err = w.identify(Message(t.Message))
		if err != nil {
			t.Refuse(err)
			return nil
		}
	}
	for _, r := range w.routes {
		if subject.Covers(r.Pattern, t.Message.Subject) {
			t.TakenBy = w.taken.By(&t.Message)
			return r
		}
	}
	t.Unhandled()
	return nil
}

func (w *Worker) identify(m Message) (semel.Identity, error) {
	header := m.Header
	// Then not even a broken key header matters. A tick keeps its key, since all its schedule's have one payload.
	if w.cfg.Key != nil && m.Tick().IsZero() {
		header = maps.Clone(header)
		maps.DeleteFunc(header, func(name string, _ []string) bool { return strings.EqualFold(name, semel.HeaderKey) })
	}
	id, err := semel.FromHeader(header)
	if !errors.Is(err, semel.ErrNoKey) {
		return id, err
	}
	if w.cfg.Key == nil {
		if id.Key = telemetry.Header(header, jetstream.MsgIDHeader); id.Key == "" {
			return id, fmt.Errorf("%w: the message has neither %s nor %s", semel.ErrNoKey, semel.HeaderKey, jetstream.MsgIDHeader)
		}
	} else if err := w.engine.Contain(func() (err error) { id.Key, err = w.cfg.Key(m); return err }); err != nil {
		return id, fmt.Errorf("%w: Config.Key: %w", semel.ErrNoKey, err)
	}
	return id, id.Validate()
}
