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
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/telemetry"
)

// route is a handler and the subjects that it takes.
type route struct {
	pattern string
	fields  []string
	handler *task.Handler
	// size is the most tasks in one of its batches.
	size int
	// perScope is the cap on one scope's tasks, or 0.
	perScope int
}

func (w *Worker) add(pattern string, s *settings, size int, h *task.Handler) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.started {
		panic("semel: a handler for " + pattern + " was registered after Run")
	}
	s.refuse(slices.Contains(w.patterns(), pattern), "it is registered twice")
	s.refuse(len(w.cfg.Subjects) > 0 && !subject.AnyCovers(w.cfg.Subjects, pattern), "Config.Subjects does not cover it")
	if err := cmp.Or(subject.CheckPattern(pattern), s.invalid); err != nil {
		w.invalid = append(w.invalid, fmt.Errorf("semel: handler for %q: %w", pattern, err))
		return
	}
	h.Route, h.Timeout = pattern, s.timeout
	w.routes = append(w.routes, &route{pattern: pattern, fields: s.fields, handler: h, size: max(size, 1), perScope: s.perScope})
}

// seal ends registration.
func (w *Worker) seal() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.started:
		return errors.New("semel: Run may be called once; make a new Worker")
	case len(w.routes)+len(w.invalid) == 0:
		return errors.New("semel: the worker has no handler")
	}
	w.started = true
	slices.SortFunc(w.routes, func(a, b *route) int { return subject.Compare(a.pattern, b.pattern) })
	return errors.Join(w.invalid...)
}

func (w *Worker) patterns() []string {
	patterns := make([]string, len(w.routes))
	for i, r := range w.routes {
		patterns[i] = r.pattern
	}
	return patterns
}

// prepare gives a task its identity, if it has none yet, and its fingerprint. It
// returns the task's route.
func (w *Worker) prepare(t *task.Arrival) *route {
	r := w.routeOf(t)
	if r != &w.unrouted {
		t.Fingerprint, t.Malformed = canon.Fingerprint(t.Message.Subject, t.Message.Payload, r.fields...)
	}
	return r
}

// routeOf is prepare without the fingerprint, for a task that is not about to run.
func (w *Worker) routeOf(t *task.Arrival) *route {
	if t.Refused() {
		return &w.unrouted
	}
	if t.Identity.Key == "" {
		var err error
		t.Identity, err = w.identify(Message(t.Message))
		if err != nil {
			t.Refuse(err)
			return &w.unrouted
		}
	}
	for _, r := range w.routes {
		if subject.Covers(r.pattern, t.Message.Subject) {
			return r
		}
	}
	t.Unhandled()
	return &w.unrouted
}

func (w *Worker) identify(m Message) (semel.Identity, error) {
	header := m.Header
	if w.cfg.Key != nil { // Then not even a broken key header matters.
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
