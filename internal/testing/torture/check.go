package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/semel/semel/internal/dev/demo/provider"
)

// judge is the checker. It reads the business tables, the streams, the answers and
// receipts that callers got, and the provider's log. Only of holds does it learn from Semel's tables.
func (r *rig) judge(ctx context.Context, performances []*performance) (v verdict, err error) {
	_, _ = fmt.Fprintln(r.progress, "All work has finished. Checking.")
	log, err := r.gatherProviderLog()
	if err != nil {
		return v, err
	}
	seen, err := r.gather(ctx, log)
	if err != nil {
		return v, err
	}
	v.judgeTasks(r.feed.work, seen)
	v.judgeAgents(r.feed.work, seen)
	if _, err := r.noteHolds(ctx); err != nil {
		return v, err
	}
	v.judgeHolds(r.holdsSeen)
	v.saw("Tasks that the producer sent twice", int(r.feed.copies.Load()-r.feed.sent.Load()))
	asked := r.provider.Stats()
	v.saw("Calls that the provider refused", asked.Calls[provider.Refused])
	v.saw("Calls that it left unanswered", asked.Calls[provider.DropBefore]+asked.Calls[provider.DropAfter])
	v.saw("Lookups that missed a call which it had carried out", asked.Missed)
	v.recoveries, err = r.gatherRecoveries(ctx, seen)
	if err != nil {
		return v, err
	}
	for _, violation := range v.recoveries.violations() {
		v.add("Recovery", violation)
	}
	for _, p := range performances {
		if err := p.judge(ctx, p.plays, log, &v); err != nil {
			return v, fmt.Errorf("check the %s: %w", p.name, err)
		}
	}
	return v, nil
}

// judgeTasks requires that each of the numbered tasks took effect exactly once.
func (v *verdict) judgeTasks(work workload, seen *evidence) {
	for _, n := range seen.strays {
		v.violated(g1, "task", n, "it took effect and was never sent")
	}
	byMode, byTwist := map[mode]int{}, map[twist]int{}
	var events, fenced int
	for n, got := range seen.tallies {
		j := work.job(n)
		byMode[j.mode]++
		byTwist[j.Twist]++
		events += int(got.events)
		if got.fenced {
			fenced++
		}
		if !v.judgeCommit(j, got) {
			continue
		}
		v.judgeTwist(j, got, seen.log)
		if j.mode == long {
			v.judgeTrip(j, seen)
		}
	}
	v.agents = byMode[agent]
	v.saw("Generated agents", v.agents)
	v.saw("Tasks in batches", byMode[batch])
	v.saw("Tasks in groups", byMode[group])
	v.saw("Tasks of a pipelined handler", byMode[pipelined])
	v.saw("Tasks with a transaction each", byMode[each])
	v.saw("Tasks that wrote through `database/sql`", byMode[viaSQL])
	v.saw("Long tasks with a memo and a charge", byMode[long])
	v.saw("Tasks with an ordering key", byMode[orderedEach]+byMode[orderedGroup]+byMode[orderedPipelined]+byMode[orderedLong])
	v.saw("Tasks that failed once", byTwist[stumbles])
	v.saw("Tasks that failed for good", byTwist[doomed])
	v.saw("Tasks that snoozed", len(seen.log[snoozeVisits]))
	v.saw("Tasks that were abandoned", byTwist[abandons])
	v.saw("Events", events)
	v.saw("Delayed events", byTwist[delays])
	v.saw("Events sent through a fence", fenced)
	v.saw("Handoffs", len(seen.handoffs))
	v.saw("Charges", seen.log.total(charges))
	v.saw("Charges that were undone", seen.log.total(refunds))
	v.saw("Mails", seen.log.total(mails))
	v.excused("Second copies of an event, held up past a duplicate window of 100 ms", seen.lateCopies)
	v.checkOrder(seen)
}

func (j job) commits() bool { return j.Twist != doomed && j.Twist != abandons }

// judgeCommit reports whether the task has the row that it should have. If not, the
// rest of its trace is wrong for that reason.
func (v *verdict) judgeCommit(j job, got tally) bool {
	switch {
	case !j.commits() && got.rows > 0:
		v.violated(g1, "task", j.N, "it failed, and has %d rows", got.rows)
		return false
	case j.commits() && !v.committedOnce("task", j.N, int(got.rows)):
		return false
	case got.events != got.rows:
		v.violated(g3, "task", j.N, "it has %d events, not %d", got.events, got.rows)
	case got.eventNonce != got.rowNonce:
		v.violated(g3, "task", j.N, "its event and its row come from different runs")
	}
	return true
}

func (v *verdict) judgeTwist(j job, got tally, log providerLog) {
	switch j.Twist {
	case stumbles:
		if got.attempt < 2 {
			v.violated(g1, "task", j.N, "the attempt that failed has committed")
		}
	case delays:
		if got.early {
			v.violated("Delay", "task", j.N, "its event was stored before it was due")
		}
	case snoozes:
		// A fault can cut a snooze short or cost an attempt, but not every time.
		visits := log[snoozeVisits][j.N]
		if len(visits) <= snoozeCount || visits[len(visits)-1].at.Sub(visits[0].at) < snoozeCount*visitTime+snoozeTime {
			v.violated("Snooze", "task", j.N, "it went on too soon, after the runs %v", visits)
		}
		// Of a long task's attempts, the provider's mishaps cost some too.
		if j.mode == each && got.attempt > snoozeCount {
			v.violated("Snooze", "task", j.N, "it has spent %d attempts", got.attempt-1)
		}
	}
}

func (v *verdict) judgeTrip(j job, seen *evidence) {
	charged, mailed := seen.log[charges][j.N], seen.log[mails][j.N]
	notices, handoffs := seen.notices[j.N], seen.handoffs[j.N]
	wantCharges, wantHandoffs := 1, 1 // A doomed trip fails after its charge.
	if j.Twist == abandons {
		wantCharges = 2
	}
	if !j.commits() {
		wantHandoffs = 0
	}
	switch {
	case len(charged) < wantCharges:
		v.violated(g2, "task", j.N, "it has %d charges, not %d", len(charged), wantCharges)
	case len(charged) > wantCharges:
		v.violated(g4, "task", j.N, "it has %d charges, not %d", len(charged), wantCharges)
	case len(mailed) > wantHandoffs:
		v.violated(g4, "task", j.N, "it has %d mails, not %d", len(mailed), wantHandoffs)
	case len(handoffs) != wantHandoffs:
		v.violated(g3, "task", j.N, "it has %d handoffs, not %d", len(handoffs), wantHandoffs)
	case !j.commits():
	case handoffs[0].key != j.key():
		v.violated(g3, "task", j.N, "its handoff has the key %q", handoffs[0].key)
	case !v.committedOnce("the notice of task", j.N, len(notices)):
	case !agree(seen.trips[j.N][0], notices[0], charged[0], mailed):
		v.violated(g8, "task", j.N, "the rows %+v and %+v disagree with the provider's %+v and %+v", seen.trips[j.N], notices, charged, mailed)
	}
	v.judgeRefunds("task", j.N, j.Twist == abandons, charged, seen.log[refunds][j.N])
}

// agree reports whether the memo and the effects gave every run what the provider has.
func agree(trip, notice booking, charge entry, mailed []entry) bool {
	return trip.Charge == charge.id && trip.Cents == charge.Cents && notice.Charge == charge.id && len(mailed) == 1 && notice.Mail == mailed[0].id
}

// judgeRefunds requires that a task which was given up had each charge refunded once,
// newest first, and any other task none.
func (v *verdict) judgeRefunds(thing string, n int, givenUp bool, charged, refunded []entry) {
	var want, got []int64
	for _, charge := range slices.Backward(charged) {
		if givenUp {
			want = append(want, charge.id)
		}
	}
	for _, refund := range refunded {
		got = append(got, refund.Cents)
	}
	switch {
	case len(slices.Compact(slices.Sorted(slices.Values(got)))) < len(got):
		v.violated(g4, thing, n, "a charge was refunded twice: %v", got)
	case !slices.Equal(got, want):
		v.violated("Undo", thing, n, "the charges %v were refunded, not %v", got, want)
	}
}
