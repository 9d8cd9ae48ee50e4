package semeltest

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/kit/probe"
)

// Drill checks that handlers are safe to crash and to retry.
//
// scenario is called once for each round, with a new, empty Env. It creates the
// tables and any fake provider, declares the workers, submits a task or two,
// and returns the invariant: what must hold when all is quiet. It does not
// call [Env.Run]; with [Env.Then] it can answer a task that waits.
//
// The first round runs undisturbed, and notes the steps that the tasks pass.
// The second has two copies of each worker and three of each task. Then a round
// for each step crashes the workers there, and starts new ones. Another runs long
// handlers again after each step, as a wait does, and one more for each effect and
// memo does the same while that call fails once: see [Env.FailedCall]. Every
// round checks the invariant, sends all tasks and handoffs again, and checks it
// once more. It also checks that a reader ends with the progress of the first round.
// A failure names the step.
func Drill(t T, scenario func(*Env) (invariant func() error)) {
	t.Helper()
	d := drill{t: t, postgres: startPostgres(t), scenario: scenario, reported: map[string]bool{}}
	survey, calls := &tripwire{}, &tripwire{}
	if !d.round("with no crash", func(e *Env) { e.crash, e.calls = survey, calls }) {
		return // Every other round would fail too, and say nothing new.
	}
	if len(survey.passed) == 0 {
		t.Errorf("semeltest: no task reached a handler; submit one on a subject that a worker handles")
		return
	}
	d.round("with duplicates racing on two workers", func(e *Env) {
		tasks := e.Messages(">")
		e.workers = slices.Repeat(e.workers, 2)
		e.duplicate(slices.Repeat(slices.DeleteFunc(tasks, func(m Message) bool { return m.Identity.Key == "" }), 2))
	})
	for _, at := range survey.passed {
		d.crashAt(at)
	}
	if slices.ContainsFunc(survey.passed, crashPoint.isJournalled) {
		d.rerunAfterEachStep(calls.passed)
	}
	t.Logf("semeltest: drilled a crash at %d steps, and a failure of %d calls", len(survey.passed), len(calls.passed))
}

type drill struct {
	t        T
	postgres *devservers.Postgres
	scenario func(*Env) func() error
	reported map[string]bool
	progress progressCheck
}

// crashAt runs the round for one step.
func (d *drill) crashAt(at crashPoint) {
	d.t.Helper()
	missed := func() bool {
		wire := &tripwire{target: at}
		return d.round("with a crash "+at.String(), func(e *Env) { e.crash = wire }) && !wire.tripped
	}
	if !at.dependsOnTiming() {
		if missed() {
			d.reportMissed(at)
		}
		return
	}
	const tries = 3
	for range tries {
		if !missed() {
			return
		}
	}
	d.t.Logf("semeltest: the step %s is untested: in %d rounds the answer came before the task had to wait for it", at, tries)
}

func (d *drill) reportMissed(at crashPoint) {
	d.t.Helper()
	d.t.Errorf("semeltest: no task came to the step %s this time, so it is untested; make the scenario take the same path each time", at)
}

// newEnv returns an empty Env, which its round closes.
func (d *drill) newEnv() *Env {
	d.t.Helper()
	e := &Env{t: d.t, reported: d.reported}
	d.t.Cleanup(e.close) // In case it cannot be opened.
	url, drop, err := d.postgres.NewDatabase(context.Background())
	e.must("create a database", err)
	e.closers = append(e.closers, drop)
	e.open(url)
	return e
}

func (d *drill) round(name string, disturb func(*Env)) (held bool) {
	d.t.Helper()
	e := d.newEnv()
	defer e.close()
	invariant := d.scenario(e)
	disturb(e)
	for _, again := range []bool{false, true} {
		if again {
			name += ", once every task was sent again"
			e.duplicate(e.tasks())
		}
		if err := e.run(); err != nil {
			d.t.Errorf("semeltest: %s: %v%s", name, err, e.log.tail())
			return false
		}
		if err := cmp.Or(e.strayed(), invariant(), d.progress.check(e)); err != nil {
			var parked strings.Builder
			for _, task := range e.Parked() {
				parked.WriteString("\n  " + task.String())
			}
			d.t.Errorf("semeltest: %s: %v%s", name, err, parked.String())
			return false
		}
	}
	return true
}

// duplicate stores the messages again, as a producer does that got no answer.
func (e *Env) duplicate(messages []Message) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	for _, m := range messages {
		ack, err := e.JetStream.PublishMsg(ctx, &nats.Msg{Subject: m.Subject, Header: headerOfCopy(m), Data: m.Payload})
		e.must("send a duplicate to "+m.Subject, err)
		if !ack.Duplicate {
			e.copies[position{ack.Stream, ack.Sequence}] = true
		}
	}
}

// headerOfCopy returns m's headers less the message id, by which the broker
// would drop the copy. An id that serves as the key has to stay.
func headerOfCopy(m Message) nats.Header {
	header := nats.Header{}
	for name, values := range m.Header {
		if name != nats.MsgIdHdr || m.Identity.Key == "" {
			header[name] = values
		}
	}
	return header
}

// crashPoint is the nth time that any task comes to a step under a name. Keys
// and labels are not part of it, since they may differ from round to round.
type crashPoint struct {
	step probe.Step
	name string
	nth  int
}

// dependsOnTiming reports a step that a task skips if its child or signal is quick.
func (c crashPoint) dependsOnTiming() bool {
	return slices.Contains([]probe.Step{probe.BeforeWait, probe.AfterWait, probe.BeforePark, probe.AfterPark}, c.step)
}

// isJournalled reports a step that a rerun replays.
func (c crashPoint) isJournalled() bool {
	return c.step == probe.AfterMemo || c.step == probe.AfterOutcome || c.step == probe.AfterSend
}

// String names the step as a failure does.
func (c crashPoint) String() string {
	if c.nth > 1 {
		return fmt.Sprintf("%s (%s, number %d)", c.step, c.name, c.nth)
	}
	return fmt.Sprintf("%s (%s)", c.step, c.name)
}

// tripwire notes the points that tasks pass, and trips once, at its target.
type tripwire struct {
	target crashPoint

	mu      sync.Mutex
	seen    []probe.Event
	passed  []crashPoint
	tripped bool
}

func (w *tripwire) trips(event probe.Event) bool {
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	// How often a task is redelivered depends on timing, so repeats do not count.
	if w.tripped || slices.Contains(w.seen, event) {
		return false
	}
	at := crashPoint{event.Step, event.Name, 1}
	for slices.Contains(w.passed, at) {
		at.nth++
	}
	w.seen, w.passed, w.tripped = append(w.seen, event), append(w.passed, at), at == w.target
	return w.tripped
}

func (w *tripwire) hasTripped() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.tripped
}
