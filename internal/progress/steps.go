package progress

import (
	"bytes"
	"context"
	"slices"

	"github.com/semel/semel/internal/pg"
)

// steps keeps what memos and calls have written. A rerun does not call their functions, so
// their events are stored with them, and added again where they are replayed.
type steps struct {
	// known is set once kept has all that earlier runs have stored.
	known bool
	// kept has each step's events under its keptID, and unstored those that await a flush.
	kept     map[pg.ID][]byte
	unstored map[pg.ID]*keptStep
	// shown has the latest try of each step that has added events in this run.
	shown map[pg.ID]*Step
}

type keptStep struct {
	id     pg.ID
	events []byte
}

// keptID depends on the step's value, since the memo that stands may be that of a run which has lost its lease.
func keptID(step pg.ID, value []byte) pg.ID {
	return pg.HashID("semel/progress/step/v1", step.String(), string(value))
}

// Step is one try of a memo's or a call's function. The writer's lock guards it.
type Step struct {
	w       *Writer
	id      pg.ID
	outer   *Step
	entries []*entry
	// ended is set once its function has returned, and keptAs once its events are kept.
	ended  bool
	keptAs pg.ID
}

type stepKey struct{ *Writer }

func (w *Writer) stepOf(ctx context.Context) *Step {
	step, _ := ctx.Value(stepKey{w}).(*Step)
	return step
}

// Begin returns the context for a step's function.
func (w *Writer) Begin(ctx context.Context, id pg.ID) (context.Context, *Step) {
	if w == nil {
		return ctx, nil
	}
	step := &Step{w: w, id: id, outer: w.stepOf(ctx)}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.steps.shown[id].withdraw()
	return context.WithValue(ctx, stepKey{w}, step), step
}

func (s *Step) note(e *entry) {
	if s.ended {
		return
	}
	if len(s.entries) == 0 {
		if s.w.steps.shown == nil {
			s.w.steps.shown = map[pg.ID]*Step{}
		}
		s.w.steps.shown[s.id] = s
	}
	s.entries = append(s.entries, e)
}

// Keep stores the step's events. Call it before the step itself is stored, with the value
// that [Writer.Stands] will be given.
func (s *Step) Keep(ctx context.Context, value []byte) error {
	if s == nil {
		return nil
	}
	if err := s.w.learnSteps(ctx); err != nil {
		return err
	}
	if changed, err := s.keep(value); !changed || err != nil {
		return err
	}
	return s.w.flushNow(ctx, false)
}

func (s *Step) keep(value []byte) (changed bool, err error) {
	all := &s.w.steps
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	s.ended = true
	if len(s.entries) == 0 && len(all.kept) == 0 {
		return false, nil
	}
	s.keptAs = keptID(s.id, value)
	var events []byte
	for _, e := range s.entries {
		if !e.withdrawn { // Neither a name nor compact JSON has a tab or a newline.
			events = append(append(append(append(events, e.name...), '\t'), e.value...), '\n')
		}
	}
	switch {
	case bytes.Equal(events, all.kept[s.keptAs]) && all.unstored[s.keptAs] == nil:
		return false, nil
	case s.w.closed:
		return false, errClosed
	case all.kept == nil:
		all.kept = map[pg.ID][]byte{}
	}
	if all.unstored == nil {
		all.unstored = map[pg.ID]*keptStep{}
	}
	all.kept[s.keptAs], all.unstored[s.keptAs] = events, &keptStep{s.keptAs, events}
	return true, nil
}

// Withdraw takes back the events of a try that has failed. Readers keep them until the run
// writes others in their place, waits or ends, so a next try that begins alike resets nothing.
func (s *Step) Withdraw() {
	if s != nil {
		s.w.mu.Lock()
		defer s.w.mu.Unlock()
		s.withdraw()
	}
}

func (s *Step) withdraw() {
	if s == nil {
		return
	}
	w, touched := s.w, map[*stream]bool{}
	for _, e := range s.entries {
		if !e.withdrawn {
			e.withdrawn, touched[w.streams[e.name]] = true, true
			w.events--
			w.bytes -= len(e.name) + len(e.value)
		}
	}
	s.ended, s.entries = true, nil
	for stream := range touched {
		stream.agreed = min(stream.agreed, slices.IndexFunc(stream.entries, isWithdrawn))
		stream.entries = slices.DeleteFunc(stream.entries, isWithdrawn)
		w.flushSoon()
	}
}

func isWithdrawn(e *entry) bool { return e.withdrawn }

// Stands is told of a step whose value goes to the handler. It adds the step's events, unless the run has them.
func (w *Writer) Stands(ctx context.Context, id pg.ID, value []byte) error {
	if w == nil {
		return nil
	}
	if err := w.learnSteps(ctx); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed || len(w.steps.kept)+len(w.steps.shown) == 0 {
		return nil
	}
	keptAs, shown := keptID(id, value), w.steps.shown[id]
	if shown != nil && shown.keptAs == keptAs && slices.ContainsFunc(shown.entries, func(e *entry) bool { return !e.withdrawn }) {
		return nil
	}
	shown.withdraw()
	replay := &Step{w: w, id: id, outer: w.stepOf(ctx), keptAs: keptAs}
	for line := range bytes.Lines(w.steps.kept[keptAs]) {
		name, value, _ := bytes.Cut(line[:len(line)-1], []byte{'\t'})
		w.add(replay, string(name), value)
	}
	return nil
}

// learnSteps reads the log, unless it is known what earlier runs have kept there.
func (w *Writer) learnSteps(ctx context.Context) error {
	if w.knowsSteps() {
		return nil
	}
	w.flushing.Lock()
	defer w.flushing.Unlock()
	return w.load(ctx)
}

func (w *Writer) knowsSteps() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.steps.known
}
