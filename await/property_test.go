package await_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/programs"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

const defaultSeeds = 6

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the generated handlers")
	seeds     = flag.Uint64("seeds", defaultSeeds, "how many handlers to generate")
	sparse    = flag.Int("sparse", 1, "crash a generated handler only at every nth point")
)

// A generated handler makes the same calls and has the same result wherever it crashes.
func TestRerunsRetraceGeneratedHandlers(t *testing.T) {
	l := newLab(t)
	l.eachProgram(func(points int) []plan {
		plans := []plan{{crashAlways: true}}
		for at := 1; at <= points; at += *sparse {
			plans = append(plans, plan{crashAt: at})
		}
		return plans
	})
	l.wantEndings("done", "done with a signal for each hop", "unknown", "returned a replay")
}

// A generated handler whose path changes after a crash is held, and makes no further call.
func TestGeneratedHandlersThatStrayAreHeld(t *testing.T) {
	l := newLab(t)
	l.eachProgram(func(points int) []plan {
		return []plan{{crashAt: points / 3, deploys: true}, {crashAt: points / 2, deploys: true}, {crashAt: 3 * points / 4, deploys: true}}
	})
	l.wantEndings("strayed")
}

// lab runs trials, all on one worker.
type lab struct {
	*rig
	mu      sync.Mutex
	trials  []*trial
	endings map[string]int
}

func newLab(t *testing.T) *lab {
	l := &lab{rig: newRig(t), endings: map[string]int{}}
	w := l.worker(func(ctx context.Context, task *job) (string, error) {
		trial := l.trial(task.Data)
		result, err := trial.handle(ctx, func() { // No call of the crashed run can land any more.
			l.Exec(`UPDATE semel.journal_effects SET deadline = deadline - interval '1 hour' WHERE key = $1 AND state = 'calling'`, trial.key)
		})
		trial.locked(func() {
			if err == nil && len(trial.approvals) > 0 {
				task.Handoff("encore", "tasks.encore", programs.Errand{N: task.Data, Name: result})
			}
		})
		return result, err
	}, func(cfg *consumer.Config) {
		cfg.Concurrency, cfg.Lease, cfg.MaxAttempts = 32, time.Minute, 50
		cfg.MinBackoff, cfg.MaxBackoff = time.Millisecond, 5*time.Millisecond
	})
	consumer.HandleLong(w, programs.ChildSubject, func(_ context.Context, task *consumer.LongTask[programs.Errand]) (string, error) {
		parent := l.trial(task.Data.N)
		parent.locked(func() { parent.children = append(parent.children, task.Data.Name) })
		return task.Data.Name, nil
	})
	consumer.HandleLong(w, "tasks.encore", func(ctx context.Context, task *consumer.LongTask[programs.Errand]) (string, error) {
		return task.Data.Name, l.trial(task.Data.N).encore(ctx)
	})
	l.Exec(programs.Table)
	l.run(w)
	return l
}

func (l *lab) trial(number int) *trial {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.trials[number]
}

func (l *lab) start(seed uint64, p plan) *trial {
	t := &trial{
		Program: programs.Generate(seed, programs.Shape{Depth: 2, PutsOff: true}), plan: p, seed: seed, visited: map[probe.Event]bool{}, client: l.tasks, approvals: map[string]string{},
		sent: map[string]bool{}, stood: map[string]bool{}, flaked: map[string]bool{}, passed: map[string]bool{},
	}
	l.mu.Lock()
	t.number, t.key = len(l.trials), fmt.Sprint("trial-", len(l.trials))
	l.trials = append(l.trials, t)
	l.mu.Unlock()
	l.submit(t.key, t.number)
	return t
}

// eachProgram runs each straight through, and then under the plans for that many points.
func (l *lab) eachProgram(plansFor func(points int) []plan) {
	const atOnce = 12
	for from, end := *firstSeed, *firstSeed+*seeds; from < end; from += atOnce {
		var straight, disturbed []*trial
		for seed := from; seed < min(from+atOnce, end); seed++ {
			straight = append(straight, l.start(seed, plan{}))
		}
		l.judge(straight)
		for _, t := range straight {
			for _, p := range plansFor(t.points) {
				disturbed = append(disturbed, l.start(t.seed, p))
			}
		}
		l.judge(disturbed)
	}
}

func (l *lab) judge(trials []*trial) {
	states := make([]tasks.State, len(trials))
	for i, t := range trials {
		testenv.Eventually(l.t, fmt.Sprintf("%s of seed %d ends", t.key, t.seed), func() bool {
			state, err := l.tasks.State(l.t.Context(), t.key)
			must(l.t, err)
			states[i] = state
			return state.Phase == tasks.Done && !state.Unfinished || state.Phase == tasks.Held || state.Phase == tasks.Dead
		})
	}
	emitted := map[int][]string{}
	for _, m := range l.Messages("EVENTS") {
		var e programs.Errand
		must(l.t, json.Unmarshal(m.Data, &e))
		emitted[e.N] = append(emitted[e.N], e.Name)
	}
	for i, t := range trials {
		t.locked(func() {
			notes := testenv.Value[[]string](l.Env, `SELECT array_agg(name) FROM notes WHERE n = $1`, t.number)
			acts, state := slices.Concat(t.calls, t.children, emitted[t.number], notes), states[i]
			ending, isRight := t.verdict(state, acts)
			l.endings[ending]++
			if !isRight {
				l.t.Errorf("-seed %d, %s, %+v: %s\ncrashes: %q\nwant %s: %q of %q\ngot %s: %s of %q; %s %s",
					t.seed, t.key, t.plan, t.Text, t.crashes, ending, t.Result, t.Acts, state.Phase, state.Result, acts, state.Reason, state.Error)
			}
		})
	}
}

// verdict says how the trial should have ended, and whether it has.
func (t *trial) verdict(state tasks.State, acts []string) (ending string, isRight bool) {
	doubled, foreign, lost := t.Compare(acts)
	isOnPath := len(doubled)+len(foreign) == 0
	isHeld := state.Phase == tasks.Held && isOnPath
	switch {
	case t.changed != "":
		return "strayed", isHeld && len(t.calls) == t.callsBefore
	case t.isUnknown:
		return "unknown", isHeld && state.Reason == string(schema.ReasonEffectUnknown)
	case t.holdsDue > 0:
		return "returned a replay", isHeld && state.Reason == string(schema.ReasonUnreachedCall) && t.runsAfterHold == 0
	}
	isRight = string(state.Result) == strconv.Quote(t.Result) && isOnPath && len(lost) == 0
	if len(t.approvals) == 0 {
		return "done", isRight
	}
	for name, answer := range t.approvals {
		isRight = isRight && answer == name+" second"
	}
	return "done with a signal for each hop", isRight
}

// wantEndings keeps a change to the generator from leaving a test with nothing to show.
func (l *lab) wantEndings(endings ...string) {
	l.t.Logf("%d trials, %d runs: %v", len(l.trials), l.runs.Load(), l.endings)
	for _, ending := range endings {
		if l.endings[ending] == 0 && *seeds >= defaultSeeds {
			l.t.Errorf("no trial was to end as %q", ending)
		}
	}
}
