package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

const (
	// reachWithin is how long a run's other goroutines get to reach the acts of earlier runs.
	reachWithin = 2 * time.Second
	// branchesWithin is the same while a sibling branch runs, which may be waiting for this one.
	branchesWithin = 10 * time.Minute
)

// ErrPassedBy says that a run has left the path of an earlier one.
var ErrPassedBy = errors.New("this run has not reached what an earlier run did")

// act is a step that has changed something, or may have: a call, a transaction, a child or a message.
type act struct {
	ID   pg.ID
	Name string
	// Inside is the memos and effects from within which it was made.
	Inside []pg.ID
	// IsOpen is set for a call whose outcome is unknown, which itself keeps the task from committing.
	IsOpen bool
	began  time.Time
	// anyOrder is set if only the task's end needs it reached.
	anyOrder bool
}

// owed is the acts of earlier runs that this one has yet to reach.
type owed struct {
	mu sync.Mutex
	// inOrder is all that were owed at first, and acts those that still are.
	inOrder []pg.ID
	acts    map[pg.ID]act
	inside  map[pg.ID][]pg.ID
	// strict counts those of acts that keep a new one back. cleared is closed when it is 0.
	strict  int
	cleared chan struct{}
}

func (o *owed) load(acts []act, failures []failureRecord) {
	excuses := map[failureState]map[pg.ID]bool{failureReturned: {}, failureForgiven: {}}
	for _, f := range failures {
		if excused := excuses[f.State]; excused != nil {
			for _, id := range f.Followers {
				excused[id] = true
			}
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.acts, o.inside, o.cleared = map[pg.ID]act{}, map[pg.ID][]pg.ID{}, make(chan struct{})
	for _, a := range acts {
		if excuses[failureForgiven][a.ID] {
			continue
		}
		if a.anyOrder = excuses[failureReturned][a.ID]; !a.anyOrder {
			o.strict++
		}
		o.inOrder, o.acts[a.ID] = append(o.inOrder, a.ID), a
		for _, outer := range a.Inside {
			o.inside[outer] = append(o.inside[outer], a.ID)
		}
	}
}

func (o *owed) reach(ids ...pg.ID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, id := range ids {
		a, isOwed := o.acts[id]
		delete(o.acts, id)
		if isOwed && !a.anyOrder {
			if o.strict--; o.strict == 0 {
				close(o.cleared)
			}
		}
	}
}

func (o *owed) wasOwed(id pg.ID) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Contains(o.inOrder, id)
}

// reachInside is for a step that is replayed, and so does not run its function.
func (o *owed) reachInside(step pg.ID) { o.reach(o.actsInside(step)...) }

// actsInside returns the acts that earlier runs made from within a step.
func (o *owed) actsInside(step pg.ID) []pg.ID {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.inside[step]
}

// names lists the owed acts that keep the task from ending, or else those that keep a new one back.
func (o *owed) names(atEnd bool) (names []string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.acts) == 0 || o.strict == 0 && !atEnd {
		return nil
	}
	for _, id := range o.inOrder {
		if a, isOwed := o.acts[id]; isOwed && (atEnd && !a.IsOpen || !atEnd && !a.anyOrder) {
			names = append(names, a.Name)
		}
	}
	return names
}

// first names an act that keeps a new one back, if there is any.
func (o *owed) first() string {
	if names := o.names(false); len(names) > 0 {
		return names[0]
	}
	return ""
}

type anyOrderKey struct{}

// AnyOrder returns a context whose acts the guard lets through.
func AnyOrder(ctx context.Context) context.Context {
	return context.WithValue(ctx, anyOrderKey{}, true)
}

// guard comes before a new act. It returns nil once the run has reached all that earlier runs
// did. A run that has taken another path may be about to do the same thing in another way.
func (r *Run) guard(ctx context.Context, name string) error {
	if err := r.awaitShown(ctx, name); err != nil {
		return err
	}
	if ctx.Value(anyOrderKey{}) != nil || r.owed.first() == "" {
		return nil
	}
	defer r.waits.pause(ctx)()
	tick := time.NewTicker(reachWithin / 20)
	defer tick.Stop()
	for start, busyAt := time.Now(), time.Now(); time.Since(busyAt) < reachWithin && time.Since(start) < branchesWithin; {
		select {
		case <-r.owed.cleared:
			return nil
		case <-ctx.Done():
			return notTaken(ctx, name)
		case <-tick.C:
		}
		if r.waits.hasRunningBranch() {
			busyAt = time.Now()
		}
	}
	if err := r.Blockage(); err != nil { // That may be what has kept another branch from its acts.
		return halt{fmt.Errorf("semel: %s is refused: %w", name, err)}
	}
	earlier := r.owed.first()
	if earlier == "" {
		return nil
	}
	return r.passedBy(name+" is refused, since ", []string{earlier})
}

// CheckReached is for a handler that has returned no error. It holds a task that has passed an act by.
func (r *Run) CheckReached() error {
	if names := r.owed.names(true); len(names) > 0 {
		return r.passedBy("the task cannot end, since ", names)
	}
	return nil
}

func (r *Run) passedBy(so string, names []string) error {
	const most = 10
	if len(names) > most {
		names = append(slices.Clone(names[:most]), fmt.Sprintf("%d more", len(names)-most))
	}
	return &Stop{State: schema.Held, Reason: schema.ReasonUnreachedCall, Err: fmt.Errorf(
		"semel: key %q: %s%w: %s; a handler must take the same path in each run, so keep names, labels and their order as they were",
		r.Caller.Identity.Key, so, ErrPassedBy, strings.Join(names, ", "))}
}
