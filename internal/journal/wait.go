package journal

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// MaxSteps is the most waits, children and messages that one task has by name.
const MaxSteps = 10_000

var (
	// ErrWaiting is what a handler is told when its task must be parked.
	ErrWaiting = errors.New("the task must wait, and will be run again")
	// ErrTimeout ends a wait that no signal has ended in time.
	ErrTimeout = errors.New("timed out")
)

// WaitHost is what waits need from the run that they are part of.
type WaitHost interface {
	// Compose checks a message, and gives it its headers.
	Compose(id semel.Identity, draft message.Draft) (*message.Outgoing, error)
	// Reserve offers a message to the relay before its commit, and is then told
	// the commit's error.
	Reserve(row *message.Outgoing) (done func(commit error))
	// Fail makes the task dead, whatever its handler returns. It returns the error.
	Fail(reason schema.Reason, err error) error
}

// Waits is what one call of a handler has waited for. It is safe for concurrent use.
type Waits struct {
	host    WaitHost
	effects *Run
	holder  Holder

	mu sync.Mutex
	// winners has every step of the task, and what has ended it.
	winners map[pg.ID]string
	// payloads has the signals and messages that had ended waits when the journal was read.
	payloads map[pg.ID][]byte
	// endings is how the children stood then. One that ends later wakes the task again.
	endings map[pg.ID]*Answer
	// sent has the messages that this run has asked for.
	sent map[pg.ID]message.Draft
	// open is the waits that the task is to be parked on.
	open map[pg.ID]*Wait
	// unsure is set if a sender's open transaction kept a wait from being decided.
	unsure bool
	trunk  branch
	// running counts the branches that have begun, and are neither over nor paused.
	running int

	children childRound
	heard    heard
}

// NewWaits starts a run that shares the fate of its effects.
func NewWaits(host WaitHost, effects *Run) *Waits {
	effects.waits = &Waits{host: host, effects: effects, holder: effects.holder()}
	return effects.waits
}

// Parking is what a run has left open.
type Parking struct {
	Waits []pg.ID
	// Unsure asks for another run soon, since no wakeup may come.
	Unsure bool
	// Err names the waits.
	Err error
}

// Parking returns nil unless the task must wait.
func (r *Waits) Parking() *Parking {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.open) == 0 {
		return nil
	}
	var names []string
	for _, w := range r.open {
		names = append(names, string(w.Kind)+" "+w.Name)
	}
	slices.Sort(names)
	return &Parking{Waits: slices.Collect(maps.Keys(r.open)), Unsure: r.unsure, Err: fmt.Errorf("it waits for %q", names)}
}

// step names a step, and says whether an earlier run has begun it and what has
// ended it. A step that is new is refused once the run can no longer finish.
func (r *Waits) step(ctx context.Context, w *Wait) (begun bool, winner string, err error) {
	if err := text.CheckName("the name of a wait", w.Name); err != nil {
		return false, "", r.host.Fail(schema.ReasonPermanent, err)
	}
	if err := errors.Join(r.effects.Usable(), r.load(ctx)); err != nil {
		return false, "", err
	}
	w.ID = r.holder.WaitID(w.Kind, w.Name)
	if err := r.retrace(ctx, w); err != nil {
		return false, "", err
	}
	r.mu.Lock()
	winner, begun = r.winners[w.ID]
	steps := len(r.winners)
	r.mu.Unlock()
	if begun {
		r.effects.noteStanding(ctx, w.ID, w.sends())
		return true, winner, nil
	}
	// A task that may start a child may wait for it.
	if steps >= MaxSteps && w.Kind != WaitChildren {
		return false, "", r.host.Fail(schema.ReasonPermanent, r.errorf(w, "a task may have at most %d waits, children and messages by name", MaxSteps))
	}
	if err := errors.Join(r.Refusal(ctx), r.effects.Blockage()); err != nil {
		err = halt{r.errorf(w, "refused: %w", err)}
		Withhold(ctx, err)
		return false, "", err
	}
	return false, "", nil
}

// retrace tells the run that it has come to a step.
func (r *Waits) retrace(ctx context.Context, w *Wait) error {
	r.effects.owed.reach(w.ID)
	err := r.effects.goOn(ctx, w.ID)
	if err != nil {
		r.stop(ctx, err)
	}
	return err
}

func (r *Waits) load(ctx context.Context) error {
	err := r.effects.load(ctx)
	if err != nil {
		r.stop(ctx, err)
	}
	return err
}

// adopt takes what earlier runs have left. Nothing changes payloads or endings after it.
func (r *Waits) adopt(j *taskJournal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.winners, r.payloads, r.endings = map[pg.ID]string{}, map[pg.ID][]byte{}, map[pg.ID]*Answer{}
	r.sent, r.open = map[pg.ID]message.Draft{}, map[pg.ID]*Wait{}
	r.heard.adopt(j.waits.rows)
	for id, wait := range j.waits.rows {
		r.winners[id], r.payloads[id] = wait.Fields.Winner, wait.Value
		if child, started := j.children.rows[wait.Fields.Child]; started {
			r.children.adopt(child.Fields.Round)
		}
	}
	for id, child := range j.children.rows {
		if child.Whole {
			r.endings[id] = &Answer{ID: id, State: child.Fields.State, Value: child.Value, Error: child.Fields.Error}
		}
	}
}

// ask makes one use of Postgres. Its failure is not the task's, and the run cannot
// finish after it.
func (r *Waits) ask(ctx context.Context, use func(context.Context, *pg.DB) error) error {
	bounded, cancel := r.effects.Borrow(ctx)
	defer cancel()
	err := use(bounded, r.effects.DB)
	if err == nil {
		return nil
	}
	if pg.Code(err) == pg.CodeLeaseLost {
		err = ErrLeaseLost
	}
	err = r.effects.Interrupt(semel.Definite(fmt.Errorf("semel: a wait of key %q: %w", r.holder.Identity.Key, err)))
	r.stop(ctx, err)
	return err
}

func (r *Waits) note(w *Wait, winner string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.winners[w.ID] = winner
}

// park keeps the run from finishing, and its branch from starting anything new.
func (r *Waits) park(ctx context.Context, w *Wait, unsure bool) error {
	r.mu.Lock()
	r.open[w.ID], r.unsure = w, r.unsure || unsure
	r.mu.Unlock()
	err := r.errorf(w, "%w", ErrWaiting)
	r.stop(ctx, err)
	return err
}

func (r *Waits) errorf(w *Wait, format string, args ...any) error {
	return fmt.Errorf("semel: %s %q of key %q: %w", w.Kind, w.Name, r.holder.Identity.Key, fmt.Errorf(format, args...))
}

func (r *Waits) probe(ctx context.Context, step probe.Step, w *Wait) {
	probe.At(ctx, probe.Event{Step: step, Identity: r.holder.Identity, Name: w.Name})
}
