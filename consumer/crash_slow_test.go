//go:build slow || deployment

package consumer_test

import (
	"strings"
	"testing"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestTaskThatKillsItsProcessEndsDeadAlone(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.redeliverSoon()
		r.order(orderIDs(6)...)
		for lives, dead := 0, false; !dead; lives++ {
			if lives > 12 {
				t.Fatal("the task goes on killing its process")
			}
			child := r.startChild(childSpec{Mode: m, Poison: "o3"})
			testenv.Eventually(t, "the child or the task is dead", func() bool {
				dead = r.Count(`SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`) > 0
				return dead || child.Exited()
			})
		}
		wantEqual(t, "attempts", r.wantParked("o3", "dead", "crashed", "process died").Attempts, 2)
		r.wantOnce(5)
		r.wantNoAttemptSpent("o3")
	}, everyShortMode...)
}

func TestFrozenWorkerLosesItsKeysAndCommitsNothing(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		r.redeliverSoon()
		r.order(orderIDs(4)...)
		child := r.startChild(childSpec{Mode: m, Together: 4, Step: probe.BeforeCommit, Key: "o2", Wait: true})
		testenv.Eventually(t, "the child is about to commit", func() bool { return strings.Contains(child.Stdout(), "reached") })
		must(t, child.Freeze())

		stop := r.run(m.handle(r.worker(), place))
		r.waitCount(4, `SELECT count(*) FROM orders`)
		r.waitIdle()
		stop()

		r.Exec(`COMMENT ON TABLE orders IS 'go on'`)
		must(t, child.Thaw())
		r.order("later")
		r.waitCount(1, `SELECT count(*) FROM orders WHERE id = 'later'`)
		r.waitCount(1, `SELECT least(count(*), 1) FROM semel.task_keys WHERE key = 'o2' AND duplicates > 0`)
		r.wantOnce(5)
	}, everyShortMode...)
}

func TestLongTaskThatKillsItsProcessEndsDeadAndItsNeighboursDoNot(t *testing.T) {
	const neighbours = 6
	r := newRig(t)
	r.order(append(orderIDs(neighbours), longPoison)...)
	for deaths := 0; ; deaths++ {
		child := r.longChild(longPoison)
		testenv.Eventually(t, "the child dies or all has ended", func() bool {
			return child.Exited() || r.Count(`SELECT (SELECT count(*) FROM semel.task_keys WHERE outcome = 'done') +
				(SELECT count(*) FROM semel.task_pending WHERE state = 'dead')`) == neighbours+1
		})
		if !child.Exited() {
			break
		}
		if deaths == 10 {
			t.Fatal("the task goes on killing its process")
		}
	}
	r.wantParked(longPoison, "dead", "crashed", "process died")
	r.wantCount(neighbours, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)
	r.wantNoAttemptSpent(longPoison)
}
