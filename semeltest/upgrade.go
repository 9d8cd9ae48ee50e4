package semeltest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/schema"
)

// Upgrade declares the next version of a worker, for [UpgradeDrill] to deploy in
// place of the one that [Env.Worker] has declared under that name.
func (e *Env) Upgrade(name string, build func(consumer.Config) (*consumer.Worker, error)) {
	e.upgrades = append(e.upgrades, workerSpec{name, build})
}

// UpgradeDrill checks that a new version of a handler can finish the tasks that the
// old one has begun.
//
// scenario is as for [Drill], and also calls [Env.Upgrade]. The first round runs the
// old workers alone. Each further round stops them dead at one of the steps that
// leave a record, and goes on with the new ones. It fails the test, naming the step,
// for each call that the new version skipped or would have repeated, each stored
// value that it misread, any other task that it left parked, and a broken invariant.
func UpgradeDrill(t T, scenario func(*Env) (invariant func() error)) {
	t.Helper()
	d := upgradeDrill{drill: drill{t: t, postgres: startPostgres(t), scenario: scenario, reported: map[string]bool{}}}
	steps := d.survey()
	for _, at := range steps {
		d.upgradeAt(at)
	}
	t.Logf("semeltest: drilled an upgrade at %d steps", len(steps))
}

// recordingSteps is the steps before which a task has left something new behind.
var recordingSteps = []probe.Step{probe.AfterMemo, probe.BeforeCall, probe.AfterCall, probe.AfterOutcome, probe.AfterCommit}

type upgradeDrill struct {
	drill
	// parkedAnyway is what the old version leaves parked by itself.
	parkedAnyway []ParkedTask
}

func (d *upgradeDrill) survey() []crashPoint {
	d.t.Helper()
	e := d.newEnv()
	defer e.close()
	invariant := d.scenario(e)
	if len(e.upgrades) == 0 {
		d.t.Errorf("semeltest: there is no new version to deploy; declare one with Env.Upgrade")
		return nil
	}
	e.upgrades, e.crash = nil, &tripwire{}
	err := e.run()
	if err == nil {
		err = invariant()
	}
	if err != nil {
		d.t.Errorf("semeltest: with the old version alone: %v%s", err, e.log.tail())
		return nil
	}
	d.parkedAnyway = e.Parked()
	steps := slices.DeleteFunc(e.crash.passed, func(at crashPoint) bool { return !slices.Contains(recordingSteps, at.step) })
	if len(steps) == 0 {
		d.t.Errorf("semeltest: no task recorded anything; submit one on a subject that a worker handles")
	}
	return steps
}

func (d *upgradeDrill) upgradeAt(at crashPoint) {
	d.t.Helper()
	e := d.newEnv()
	defer e.close()
	invariant := d.scenario(e)
	e.crash = &tripwire{target: at}
	if err := e.run(); err != nil {
		d.t.Errorf("semeltest: with an upgrade %s: %v%s", at, err, e.log.tail())
		return
	}
	findings := d.findings(e)
	if err := invariant(); err != nil {
		findings = append(findings, err.Error())
	}
	if !e.crash.tripped {
		findings = append(findings, "no task came to this step this time, so it is untested; make the scenario take the same path each time")
	}
	if len(findings) > 0 {
		d.t.Errorf("semeltest: with an upgrade %s:\n  %s", at, strings.Join(findings, "\n  "))
	}
}

func (d *upgradeDrill) findings(e *Env) (findings []string) {
	d.t.Helper()
	expected := slices.Clone(d.parkedAnyway)
	for _, task := range e.Parked() {
		i := slices.IndexFunc(expected, func(p ParkedTask) bool { return p.Consumer == task.Consumer && p.Reason == task.Reason })
		if i >= 0 {
			expected = slices.Delete(expected, i, i+1)
			continue
		}
		findings = append(findings, fmt.Sprintf("%s: %s", upgradeFault(task), task))
	}
	return findings
}

// upgradeFault says what a parked task was kept from doing.
func upgradeFault(task ParkedTask) string {
	switch reason := schema.Reason(task.Reason); {
	case reason == schema.ReasonLookAlike:
		return "repeated"
	case reason == schema.ReasonUnreachedCall, strings.Contains(task.Error, journal.ErrUnreached.Error()):
		return "skipped"
	case reason == schema.ReasonMisread, reason == schema.ReasonUndecodable:
		return "misread"
	case strings.Contains(task.Error, "does not decode"), strings.Contains(task.Error, "recorded with another input"):
		return "misread"
	}
	return "parked"
}

// deploy puts the declared upgrades in place of the old workers.
func (e *Env) deploy() {
	if len(e.upgrades) == 0 {
		return
	}
	for _, upgrade := range e.upgrades {
		e.workers = slices.DeleteFunc(e.workers, func(w workerSpec) bool { return w.name == upgrade.name })
	}
	e.workers, e.upgrades = append(e.workers, e.upgrades...), nil
}
