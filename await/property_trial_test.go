package await_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/programs"
	"github.com/semel/semel/tasks"
)

// afterStep is where a handler has a step's answer, and has done nothing with it.
const afterStep probe.Step = "after step has returned"

// plan is what is done to a program.
type plan struct {
	// crashAt is the number of the point at which it crashes, or 0.
	crashAt int
	// crashAlways has it crash at each point that it has not been at before.
	crashAlways bool
	// deploys changes, after the crash, the label and input of a call that has taken effect.
	deploys bool
}

// trial is one task: a program, a plan, and providers of its own.
type trial struct {
	programs.Program
	plan
	seed   uint64
	number int
	key    string
	client *tasks.Client

	mu      sync.Mutex
	points  int
	visited map[probe.Event]bool
	crashes []string
	// calls is those that took effect, and children those that ran.
	calls, children []string
	// sent has the messages and children that were sent, and stood the acts that the handler saw succeed.
	sent, stood map[string]bool
	// approvals has the last answer that each signal has given.
	approvals map[string]string
	// flaked has the steps that have been flaky, and passed the failures after which a step stands.
	flaked, passed map[string]bool
	// changed is the call that the deploy has changed, and callsBefore how many had taken effect by then.
	changed     string
	callsBefore int
	// isUnknown is set once a crash has hidden the outcome of a blind call.
	isUnknown bool
	// holdsDue counts the runs that returned a replayed failure after which an act stands.
	holdsDue, runsAfterHold int
}

// attempt is one run of a trial's handler. It is the program's world, and its drill.
type attempt struct {
	*trial
	crashed, actedOnReplay atomic.Bool
	cancel                 context.CancelFunc
}

type crash struct{}

// handle runs the program once. A crash is a panic, which ends a step at its point so that it
// writes nothing more. The handler then asks for another run, and says nothing of its failures.
func (t *trial) handle(ctx context.Context, afterCrash func()) (result string, err error) {
	t.locked(func() { t.runsAfterHold += t.holdsDue })
	ctx, cancel := context.WithCancel(probe.WithMeddler(ctx, probe.Meddler{Hurries: true}))
	defer cancel()
	a := &attempt{trial: t, cancel: cancel}
	untilCrash(func() {
		result, err = t.Run(probe.With(ctx, a.at), t.number, a, a)
		a.at(probe.Event{Step: probe.BeforeCommit})
	})
	switch {
	case a.crashed.Load():
		afterCrash()
		return "", semel.Snooze(time.Millisecond)
	case err == nil || effect.MustReturn(err):
		return result, err
	case a.actedOnReplay.Load():
		t.locked(func() { t.holdsDue++ })
	}
	if t.seed%3 == 0 {
		return "", fmt.Errorf("as text: %v", err) //nolint:errorlint // Handlers do this.
	}
	return "", err
}

func untilCrash(run func()) {
	defer func() {
		if p := recover(); p != nil && p != (crash{}) {
			panic(p)
		}
	}()
	run()
}

func (t *trial) locked(do func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	do()
}

// at is told of each point. After a crash, the other branches end at their next.
func (a *attempt) at(e probe.Event) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.points++
	a.sent[e.Name] = a.sent[e.Name] || e.Step == probe.AfterSend
	hidesOutcome := e.Name == programs.Blind && (e.Step == probe.BeforeCall || e.Step == probe.AfterCall)
	isNew := !a.visited[e] && !hidesOutcome
	a.visited[e] = true
	if a.crashed.Load() || a.points == a.crashAt || a.crashAlways && isNew {
		a.crashes, a.isUnknown = append(a.crashes, fmt.Sprint(e.Step, " ", e.Name, " ", e.Label)), a.isUnknown || hidesOutcome
		a.crashed.Store(true)
		a.cancel()
		panic(crash{})
	}
}

// Flakes is never true in a trial of the guard, which is laxer after a returned failure.
func (t *trial) Flakes(_ context.Context, step string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	isFirst := !t.flaked[step]
	t.flaked[step] = true
	return isFirst && !t.deploys
}

func (t *trial) HasRecovered(_ context.Context, failure string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.passed[failure]
}

// Recover does not mind a memo, since a crash that is a panic loses none.
func (t *trial) Recover(failure string, _ bool) { t.locked(func() { t.passed[failure] = true }) }

func (t *trial) HasSent(name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.sent[name]
}

// Label returns a call's label and input, as today's code has them.
func (t *trial) Label(name string) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.deploys && t.changed == "" && len(t.crashes) > 0 && slices.Contains(t.calls, name) {
		t.changed, t.callsBefore = name, len(t.calls)
	}
	if t.changed == name {
		return name + " changed"
	}
	return name
}

func (a *attempt) AfterStep(behind []string, err error) {
	a.at(probe.Event{Step: afterStep, Label: fmt.Sprint(behind, err)})
}

func (t *trial) Stands(act string) { t.locked(func() { t.stood[act] = true }) }

func (a *attempt) PassesWithReplay(acts []string) {
	a.locked(func() {
		if slices.ContainsFunc(acts, func(name string) bool { return a.stood[name] }) {
			a.actedOnReplay.Store(true)
		}
	})
}

func (t *trial) Effect(via, act string, answer func(context.Context) error) effect.Effect[string, string] {
	e := effect.Effect[string, string]{Name: via, PauseAfter: 1 << 20, Call: func(ctx context.Context, _, _ string) (string, error) {
		err := answer(ctx)
		if err == nil {
			t.locked(func() { t.calls = append(t.calls, act) })
		}
		return act, err
	}}
	if via == programs.LookedUp {
		e.Lookup = func(context.Context, string, string) (string, effect.Status, error) {
			t.mu.Lock()
			defer t.mu.Unlock()
			if slices.Contains(t.calls, act) {
				return act, effect.Done, nil
			}
			return "", effect.Absent, nil
		}
	}
	return e
}

func (t *trial) Ask(q programs.Question) error {
	return q.Answer(context.Background(), t.client, t.key, programs.FirstAnswer)
}

func (t *trial) Approved(name, answer string) { t.locked(func() { t.approvals[name] = answer }) }

// encore is the next hop, which waits for each of the first's signals again, and must get answers of its own.
func (t *trial) encore(ctx context.Context) error {
	var names []string
	t.locked(func() { names = slices.Sorted(maps.Keys(t.approvals)) })
	for _, name := range names {
		answer, err := await.Signal[string](ctx, name, 0)
		if errors.Is(err, await.ErrWaiting) {
			err = errors.Join(err, programs.Question{Name: name}.Answer(context.Background(), t.client, t.key, "second"))
		}
		if err != nil {
			return err
		}
		t.Approved(name, answer)
	}
	return nil
}

// ForTransaction leaves out the point inside one, where Semel would take the panic for the handler's own.
func (a *attempt) ForTransaction(ctx context.Context) context.Context {
	return probe.With(ctx, func(e probe.Event) {
		if e.Step != probe.BeforeMemo {
			a.at(e)
		}
	})
}

// Parallel carries a branch's crash to the handler's own goroutine.
func (a *attempt) Parallel(ctx context.Context, branches ...func(context.Context) error) error {
	for i, branch := range branches {
		branches[i] = func(ctx context.Context) (err error) {
			untilCrash(func() { err = branch(ctx) })
			return err
		}
	}
	err := await.Parallel(ctx, branches...)
	if a.crashed.Load() {
		panic(crash{})
	}
	return err
}
