package journal

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Runner is one of the things that can end a wait: a signal, a child or a timer.
type Runner struct {
	// Signal is the name of a signal, Shape what its payload must look like, and
	// Check says why a payload does not decode.
	Signal string
	Shape  []byte
	Check  func(payload []byte) error
	// Child is the name that a child was started under.
	Child string
	// After is the time of a timer, which has neither name.
	After time.Duration
}

// The winners that are no answer.
const (
	timer = "timer"
	// nobody wins a wait whose signals have all been closed.
	nobody = "nobody"
)

// label is how a runner is stored as a winner. It has no position in it, so that
// a deploy may reorder a wait's runners.
func (c Runner) label() string {
	switch {
	case c.Signal != "":
		return "signal " + c.Signal
	case c.Child != "":
		return "child " + c.Child
	}
	return timer
}

func (r *Waits) childID(name string) pg.ID { return ChildID(r.Recipient(WaitStart, name)) }

// race is a wait that the first of its runners ends.
type race struct {
	Wait
	byChild  map[pg.ID]Runner
	bySignal map[string]Runner
	signals  []Expected
}

func (r *Waits) newRace(kind WaitKind, name string, runners []Runner) (*race, error) {
	w := &race{Wait: Wait{Kind: kind, Name: name}, byChild: map[pg.ID]Runner{}, bySignal: map[string]Runner{}}
	for _, c := range runners {
		if c.label() == timer {
			if !w.Timed || c.After < w.Timeout {
				w.Timed, w.Timeout = true, c.After
			}
			continue
		}
		if c.Signal == "" {
			id := r.childID(c.Child)
			w.Answers, w.byChild[id] = append(w.Answers, id), c
			continue
		}
		if err := text.CheckName("the name of a signal", c.Signal); err != nil {
			return nil, err
		}
		w.signals, w.bySignal[c.Signal] = append(w.signals, Expected{Name: c.Signal, Shape: c.Shape}), c
	}
	// One order everywhere, so that two waits cannot deadlock on their signals.
	slices.SortFunc(w.signals, func(a, b Expected) int { return strings.Compare(a.Name, b.Name) })
	return w, nil
}

// rule decides a race. An answer beats a timer however late the worker looks,
// since its sender has been told that it was delivered.
func (w *race) rule(seen Sighting) Ruling {
	ruling, closed := Ruling{Refused: map[*Answer]error{}}, 0
	for _, a := range seen.Answers {
		c := w.byChild[a.ID]
		if a.signal != "" {
			c = w.bySignal[a.signal]
		}
		if a.State == AnswerClosed {
			closed++
		}
		if a.State == AnswerOpen || a.State == AnswerClosed {
			continue
		}
		if c.Check != nil && !a.Taken {
			if err := c.Check(a.Value); err != nil {
				ruling.Refused[a] = err
				continue
			}
		}
		ruling.Winner, ruling.Taken = c.label(), a
		return ruling
	}
	hopeless := closed > 0 && closed == len(seen.Answers)
	switch {
	case w.passesOver(ruling):
	case seen.Expired:
		ruling.Winner = timer
	case hopeless && (w.Kind == WaitSignal || !seen.Timed):
		ruling.Winner = nobody
	}
	return ruling
}

// passesOver reports whether a ruling has dropped a message. Another may be behind it.
func (w *race) passesOver(ruling Ruling) bool { return w.Kind == WaitNext && len(ruling.Refused) > 0 }

// Race returns the place of the runner that has ended the wait of this name, and
// the payload if that is a signal. Its error wraps ErrWaiting while none has.
func (r *Waits) Race(ctx context.Context, kind WaitKind, name string, runners []Runner) (place int, payload []byte, err error) {
	w, err := r.newRace(kind, name, runners)
	if err != nil {
		return -1, nil, r.host.Fail(schema.ReasonPermanent, err)
	}
	w.Inside = enclosing(ctx)
	begun, winner, err := r.step(ctx, &w.Wait)
	if err == nil && !begun {
		err = r.begin(ctx, &w.Wait)
	}
	if err == nil && winner == "" {
		winner, err = r.decide(ctx, w)
	}
	if err != nil {
		return -1, nil, err
	}
	place = slices.IndexFunc(runners, func(c Runner) bool { return c.label() == winner && (winner != timer || c.After == w.Timeout) })
	switch {
	case winner == nobody, winner == timer && (kind == WaitSignal || kind == WaitNext):
		return -1, nil, semel.Permanent(r.errorf(&w.Wait, "%w", ErrTimeout))
	case place < 0:
		return -1, nil, r.host.Fail(schema.ReasonPermanent, r.errorf(&w.Wait, "it was ended by %s, which it no longer waits for", winner))
	}
	if err := r.heard.succeed(ctx, &w.Wait, runners[place].Signal); err != nil {
		return -1, nil, r.refuse(ctx, r.errorf(&w.Wait, "%w", err))
	}
	if runners[place].Signal == "" {
		return place, nil, nil
	}
	payload, err = r.taken(ctx, &w.Wait, runners[place].Signal)
	return place, payload, err
}

// taken returns the payload of the signal that has ended a wait.
func (r *Waits) taken(ctx context.Context, w *Wait, signal string) (payload []byte, err error) {
	if recalled := r.payloads[w.ID]; recalled != nil {
		return bytes.Clone(recalled), nil
	}
	err = r.ask(ctx, func(ctx context.Context, db *pg.DB) (err error) {
		payload, err = readTaken(ctx, db, w, signal)
		return err
	})
	if err == nil && payload == nil {
		err = r.host.Fail(schema.ReasonPermanent, r.errorf(w, "the payload that it took has been deleted"))
	}
	return payload, err
}

func (r *Waits) begin(ctx context.Context, w *Wait) error {
	r.probe(ctx, probe.BeforeWait, w)
	err := r.ask(ctx, func(ctx context.Context, db *pg.DB) error { return insertOpenWait(ctx, db, r.holder, w) })
	if err == nil {
		r.note(w, "")
	}
	return err
}

// decide ends a race if it can, and otherwise parks the task on it.
func (r *Waits) decide(ctx context.Context, w *race) (winner string, err error) {
	var ruling Ruling
	unsure := false
	err = r.ask(ctx, func(ctx context.Context, db *pg.DB) (err error) {
		ruling, err = look(ctx, db, r.holder, &w.Wait, w.signals, w.rule)
		unsure = pg.LockTimeout(err)
		if unsure {
			ruling, err = Ruling{}, nil
		}
		return err
	})
	if err != nil {
		return "", err
	}
	for a, why := range ruling.Refused {
		r.effects.Logger.Warn("semel: a signal does not decode, so the task waits for another",
			"key", r.holder.Identity.Key, "scope", r.holder.Identity.Scope, "signal", a.signal, "error", why)
	}
	if w.passesOver(ruling) {
		return r.decide(ctx, w)
	}
	probe.At(ctx, probe.Event{Step: probe.AfterWait, Identity: r.holder.Identity, Name: w.Name, Label: ruling.Winner})
	if ruling.Winner == "" {
		return "", r.park(ctx, &w.Wait, unsure)
	}
	r.note(&w.Wait, ruling.Winner)
	return ruling.Winner, nil
}

// Children returns how the children with these names have ended, in their order.
// Its error wraps ErrWaiting until all have, so the task runs once for them all.
func (r *Waits) Children(ctx context.Context, names []string) ([]*Answer, error) {
	if err := r.effects.Usable(); err != nil || len(names) == 0 {
		return nil, err
	}
	w := &Wait{Kind: WaitChildren, Name: names[0]}
	if len(names) > 1 {
		w.Name = fmt.Sprintf("%s and %d more (%.8s)", text.Clip(names[0], 200), len(names)-1, digest.Hex("semel/children/v1", names...))
	}
	for _, name := range names {
		w.Answers = append(w.Answers, r.childID(name))
	}
	answers, err := r.answers(ctx, w.Answers, false)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(answers, func(a *Answer) bool { return a.State == AnswerOpen }) {
		return r.answers(ctx, w.Answers, true)
	}
	begun, _, err := r.step(ctx, w)
	if err == nil && !begun {
		err = r.begin(ctx, w)
	}
	if err != nil {
		return nil, err
	}
	return nil, r.park(ctx, w, false)
}

// answers reads answers that must exist, in the order of their ids.
func (r *Waits) answers(ctx context.Context, ids []pg.ID, values bool) ([]*Answer, error) {
	err := r.load(ctx)
	if err != nil {
		return nil, err
	}
	known, byID := r.endings, map[pg.ID]*Answer{}
	if others := slices.DeleteFunc(slices.Clone(ids), func(id pg.ID) bool { return known[id] != nil }); len(others) > 0 {
		err = r.ask(ctx, func(ctx context.Context, db *pg.DB) error {
			found, err := loadAnswers(ctx, db, others, values)
			for _, a := range found {
				byID[a.ID] = a
			}
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	answers := make([]*Answer, len(ids))
	for i, id := range ids {
		found := cmp.Or(known[id], byID[id])
		if found == nil {
			return nil, r.host.Fail(schema.ReasonPermanent, fmt.Errorf("semel: the answer %s that key %q waits for has been deleted", id, r.holder.Identity.Key))
		}
		answers[i] = &Answer{ID: id, State: found.State, Error: found.Error}
		if values {
			answers[i].Value = bytes.Clone(found.Value)
		}
	}
	return answers, nil
}
