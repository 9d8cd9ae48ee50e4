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
	"github.com/semel/semel/tasks"
)

// The two effects. Only the first can find out whether a call took effect.
const lookedUp, blind = "call", "blind"

// afterStep is where a handler has a step's answer, and has done nothing with it.
const afterStep probe.Step = "after step has returned"

// errand is the payload of a child, and of the next hop, whose name is the result.
type errand struct {
	Trial int
	Name  string
}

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
	program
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

// attempt is one run of a trial's handler.
type attempt struct {
	*trial
	crashed, actedOnReplay atomic.Bool
	cancel                 context.CancelFunc
}

// line is one branch of an attempt.
type line struct {
	*attempt
	// behind is the failures that it has gone on from.
	behind []string
	// holdsReplay is set once it has been given a replayed failure, which it will return.
	holdsReplay bool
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
		result, err = t.run(probe.With(ctx, a.at), &line{attempt: a})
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
	hidesOutcome := e.Name == blind && (e.Step == probe.BeforeCall || e.Step == probe.AfterCall)
	isNew := !a.visited[e] && !hidesOutcome
	a.visited[e] = true
	if a.crashed.Load() || a.points == a.crashAt || a.crashAlways && isNew {
		a.crashes, a.isUnknown = append(a.crashes, fmt.Sprint(e.Step, " ", e.Name, " ", e.Label)), a.isUnknown || hidesOutcome
		a.crashed.Store(true)
		a.cancel()
		panic(crash{})
	}
}

// flakeOnce is a provider that fails the first time. The guard is laxer after a returned
// failure, so a trial of the guard has none.
func (t *trial) flakeOnce(name string, isFlaky bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !isFlaky || t.flaked[name] || t.deploys {
		return nil
	}
	t.flaked[name] = true
	return semel.Definite(errFlaky)
}

// failUntilPassed is a provider that recovers at the worst time: as soon as a later step stands.
func (t *trial) failUntilPassed(at string, failure error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.passed[at] {
		return nil
	}
	return failure
}

func (t *trial) hasSent(name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.sent[name]
}

// deployed returns a call's label and input, as today's code has them.
func (t *trial) deployed(name string) string {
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

func (l *line) goOnFrom(at string) { l.behind = append(l.behind, at) }

// after follows each step.
func (l *line) after(err error) error {
	if err == nil {
		l.locked(func() {
			for _, at := range l.behind {
				l.passed[at] = true
			}
		})
	}
	l.at(probe.Event{Step: afterStep, Label: fmt.Sprint(l.behind, err)})
	return err
}

func (l *line) afterAct(name string, err error) error {
	if err == nil {
		l.locked(func() { l.stood[name] = true })
		l.comePast([]string{name})
	}
	return l.after(err)
}

// comePast notes those of the acts that stand.
func (l *line) comePast(acts []string) {
	l.locked(func() {
		if l.holdsReplay && slices.ContainsFunc(acts, func(name string) bool { return l.stood[name] }) {
			l.actedOnReplay.Store(true)
		}
	})
}

// effect adds act to the trial's calls, unless answer fails.
func (l *line) effect(via, act string, answer func() error) effect.Effect[string, string] {
	e := effect.Effect[string, string]{Name: via, PauseAfter: 1 << 20, Call: func(context.Context, string, string) (string, error) {
		err := answer()
		if err == nil {
			l.locked(func() { l.calls = append(l.calls, act) })
		}
		return act, err
	}}
	if via == lookedUp {
		e.Lookup = func(context.Context, string, string) (string, effect.Status, error) {
			l.mu.Lock()
			defer l.mu.Unlock()
			if slices.Contains(l.calls, act) {
				return act, effect.Done, nil
			}
			return "", effect.Absent, nil
		}
	}
	return e
}

func (l *line) call(ctx context.Context, via, label, input string, answer func() error) (string, error) {
	asked := false
	result, err := l.effect(via, input, func() error { asked = true; return answer() }).Do(ctx, label, input)
	l.holdsReplay = l.holdsReplay || !asked && errors.Is(err, errFlaky)
	return result, l.afterAct(input, err)
}

// approval waits for a signal, which is sent only once the wait is open.
func (t *trial) approval(ctx context.Context, name, round string) (string, error) {
	answer, err := await.Signal[string](ctx, name, 0)
	if errors.Is(err, await.ErrWaiting) {
		_, failed := t.client.SignalWithID(context.Background(), nil, t.key, name, round, name+" "+round)
		err = errors.Join(err, failed)
	}
	if err == nil {
		t.locked(func() { t.approvals[name] = answer })
	}
	return answer, err
}

// next waits for a message, and has all of them sent if there is none.
func (t *trial) next(ctx context.Context, mailbox string, messages ...string) (string, error) {
	said, err := await.Next[string](ctx, mailbox, 0)
	if errors.Is(err, await.ErrWaiting) {
		for _, message := range messages {
			_, failed := t.client.Send(context.Background(), nil, t.key, mailbox, message, message)
			err = errors.Join(err, failed)
		}
	}
	return said, err
}

// encore is the next hop, which waits for each of the first's signals again.
func (t *trial) encore(ctx context.Context) (err error) {
	var names []string
	t.locked(func() { names = slices.Sorted(maps.Keys(t.approvals)) })
	for i := 0; i < len(names) && err == nil; i++ {
		_, err = t.approval(ctx, names[i], "second")
	}
	return err
}

// outsideTransaction leaves out the point inside one, where Semel would take the panic for the handler's own.
func (a *attempt) outsideTransaction(e probe.Event) {
	if e.Step != probe.BeforeMemo {
		a.at(e)
	}
}

func (l *line) memo(ctx context.Context, name string, actsInside []string, fn func(context.Context) (string, error)) (string, error) {
	asked := false
	result, err := effect.Memo(ctx, name, func(ctx context.Context) (string, error) {
		asked = true
		return fn(ctx)
	})
	if !asked {
		l.comePast(actsInside)
		l.holdsReplay = l.holdsReplay || errors.Is(err, errFlaky)
	}
	return result, l.after(err)
}

func (l *line) parallel(ctx context.Context, parts []program) (string, error) {
	results, lines := make([]string, len(parts)), make([]line, len(parts))
	var branches []func(context.Context) error
	for i, part := range parts {
		lines[i] = line{attempt: l.attempt, behind: slices.Clone(l.behind), holdsReplay: l.holdsReplay}
		branches = append(branches, func(ctx context.Context) (err error) {
			untilCrash(func() { results[i], err = part.run(ctx, &lines[i]) })
			return err
		})
	}
	err := await.Parallel(ctx, branches...)
	if l.crashed.Load() {
		panic(crash{})
	}
	before := len(l.behind)
	for _, branch := range lines {
		l.behind, l.holdsReplay = append(l.behind, branch.behind[before:]...), l.holdsReplay || branch.holdsReplay
	}
	return fmt.Sprint(results), err
}
