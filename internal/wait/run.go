// Package wait has the rules of signals, timers and children, for one run of a
// long handler. It knows its host, the engine, only through Host.
package wait

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/text"
)

// MaxSteps is the most waits, children and messages that one task has by name.
const MaxSteps = 10_000

var (
	// ErrWaiting is what a handler is told when its task must be parked.
	ErrWaiting = errors.New("the task must wait, and will be run again")
	// ErrTimeout ends a wait that no signal has ended in time.
	ErrTimeout = errors.New("timed out")
)

// Host is what waits need from the run that they are part of.
type Host interface {
	// Compose checks a message, and gives it its headers.
	Compose(id semel.Identity, draft message.Draft) (*store.Outgoing, error)
	// Reserve offers a message to the relay before its commit, and is then told
	// whether that certainly happened.
	Reserve(row *store.Outgoing) (done func(committed bool))
	// Fail makes the task dead, whatever its handler returns. It returns the error.
	Fail(reason store.Reason, err error) error
}

// Run is what one call of a handler has waited for. It is safe for concurrent use.
type Run struct {
	host    Host
	effects *ledger.Run
	holder  store.Holder

	// loading is held while the task's steps are read, which happens once.
	loading sync.Mutex

	mu sync.Mutex
	// winners has every step of the task, and what has ended it.
	winners map[store.ID]string
	// sent has the messages that this run has asked for.
	sent map[store.ID]message.Draft
	// open is the waits that the task is to be parked on.
	open map[store.ID]*store.Wait
	// unsure is set if a sender's open transaction kept a wait from being decided.
	unsure bool
	trunk  branch
}

// NewRun starts a run that shares the fate of its effects.
func NewRun(host Host, effects *ledger.Run) *Run {
	return &Run{host: host, effects: effects, holder: store.Holder{
		Lease: effects.Caller.Lease, LeaseLength: effects.LeaseLength, Consumer: effects.Consumer, Identity: effects.Caller.Identity,
	}}
}

// Parking is what a run has left open.
type Parking struct {
	Waits []store.ID
	// Unsure asks for another run soon, since no wakeup may come.
	Unsure bool
	// Err names the waits.
	Err error
}

// Parking returns nil unless the task must wait.
func (r *Run) Parking() *Parking {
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
func (r *Run) step(ctx context.Context, w *store.Wait) (begun bool, winner string, err error) {
	if err := text.CheckName("the name of a wait", w.Name); err != nil {
		return false, "", r.host.Fail(store.ReasonPermanent, err)
	}
	if err := errors.Join(r.effects.Usable(), r.load(ctx)); err != nil {
		return false, "", err
	}
	w.ID = r.holder.WaitID(w.Kind, w.Name)
	r.mu.Lock()
	winner, begun = r.winners[w.ID]
	steps := len(r.winners)
	r.mu.Unlock()
	if begun {
		return true, winner, nil
	}
	if steps >= MaxSteps {
		return false, "", r.host.Fail(store.ReasonPermanent, r.errorf(w, "a task may have at most %d waits, children and messages by name", MaxSteps))
	}
	if err := errors.Join(r.Refusal(ctx), r.effects.Blockage()); err != nil {
		err = r.errorf(w, "refused: %w", err)
		ledger.Withhold(ctx, err)
		return false, "", err
	}
	return false, "", nil
}

func (r *Run) load(ctx context.Context) error {
	r.loading.Lock()
	defer r.loading.Unlock()
	if r.winners != nil {
		return nil
	}
	var winners map[store.ID]string
	err := r.ask(ctx, func(ctx context.Context, s *store.Store) (err error) {
		winners, err = s.Winners(ctx, r.holder)
		return err
	})
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.winners, r.sent, r.open = winners, map[store.ID]message.Draft{}, map[store.ID]*store.Wait{}
	return nil
}

// ask makes one use of Postgres. Its failure is not the task's, and the run cannot
// finish after it.
func (r *Run) ask(ctx context.Context, use func(context.Context, *store.Store) error) error {
	bounded, cancel := r.effects.Borrow(ctx)
	defer cancel()
	err := use(bounded, r.effects.Store)
	if err == nil {
		return nil
	}
	if store.Code(err) == store.CodeLeaseLost {
		err = ledger.ErrLeaseLost
	}
	err = r.effects.Interrupt(semel.Definite(fmt.Errorf("semel: a wait of key %q: %w", r.holder.Identity.Key, err)))
	r.stop(ctx, err)
	return err
}

func (r *Run) note(w *store.Wait, winner string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.winners[w.ID] = winner
}

// park keeps the run from finishing, and its branch from starting anything new.
func (r *Run) park(ctx context.Context, w *store.Wait, unsure bool) error {
	r.mu.Lock()
	r.open[w.ID], r.unsure = w, r.unsure || unsure
	r.mu.Unlock()
	err := r.errorf(w, "%w", ErrWaiting)
	r.stop(ctx, err)
	return err
}

func (r *Run) errorf(w *store.Wait, format string, args ...any) error {
	return fmt.Errorf("semel: %s %q of key %q: %w", w.Kind, w.Name, r.holder.Identity.Key, fmt.Errorf(format, args...))
}

func (r *Run) probe(ctx context.Context, step probe.Step, w *store.Wait) {
	probe.At(ctx, probe.Event{Step: step, Identity: r.holder.Identity, Name: w.Name})
}
