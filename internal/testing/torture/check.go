package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/testing/meddle"
)

// verdict is what the checker found.
type verdict struct {
	tasks, doomed                          int
	byMode                                 map[mode]int
	rows, events, handoffs, charges, mails int
	// claims counts the tasks that wait, by their outcome.
	claims map[meddle.Outcome]int
	// excused counts second copies from a relay that froze in mid-send for
	// longer than the duplicate window, which is where the guarantee ends.
	excused int
	// ordered counts the rows whose order was checked.
	ordered    int
	violations []string
}

func (v *verdict) violated(n int, format string, args ...any) {
	v.violations = append(v.violations, fmt.Sprintf("task %d: ", n)+fmt.Sprintf(format, args...))
}

func (v *verdict) err() error {
	if len(v.violations) == 0 {
		return nil
	}
	return fmt.Errorf("%d violations, starting with:\n%s", len(v.violations), strings.Join(v.violations[:min(len(v.violations), 20)], "\n"))
}

// trace is what one task left behind.
type trace struct {
	rows, notices    []row
	events, handoffs []message
	charges, mails   []entry
}

// check requires that each of the tasks took effect exactly once.
func check(work workload, tasks int, seen evidence) verdict {
	v := verdict{tasks: tasks, byMode: map[mode]int{}, rows: len(seen.rows)}
	traces := make([]trace, tasks)
	of := func(n int) *trace {
		if n < 0 || n >= tasks {
			v.violated(n, "took effect and was never sent")
			return &trace{}
		}
		return &traces[n]
	}
	for _, r := range seen.rows {
		if t := of(r.N); r.Table == "notices" {
			t.notices = append(t.notices, r)
		} else {
			t.rows = append(t.rows, r)
		}
	}
	for _, m := range seen.messages {
		switch t := of(m.N); {
		case m.subject == notifySubject:
			t.handoffs, v.handoffs = append(t.handoffs, m), v.handoffs+1
		case len(t.events) > 0 && seen.excuses(t.events[0], m):
			v.excused++
		default:
			t.events, v.events = append(t.events, m), v.events+1
		}
	}
	for _, e := range seen.log {
		if t := of(e.N); e.mail {
			t.mails, v.mails = append(t.mails, e), v.mails+1
		} else {
			t.charges, v.charges = append(t.charges, e), v.charges+1
		}
	}
	v.checkOrder(seen.sent, seen.posted)
	for n := range traces {
		t, _ := work.task(n)
		v.byMode[work.mode(n)]++
		v.judge(t, work.mode(n) == long, &traces[n])
	}
	return v
}

// excuses reports whether again is a true copy that was stored as a worker thawed.
func (e *evidence) excuses(first, again message) bool {
	return again.subject == "brief.done" && again.event == first.event && again.key == first.key &&
		slices.ContainsFunc(e.thaws, func(thaw time.Time) bool { return again.stored.After(thaw) && again.stored.Sub(thaw) < time.Second })
}

func (v *verdict) judge(t task, isLong bool, got *trace) {
	var commits, charges int
	if commits = 1; t.Doomed {
		commits = 0
		v.doomed++
	}
	if isLong {
		charges = 1 // A doomed trip fails after its charge.
	}
	before := len(v.violations)
	for _, c := range []struct {
		what      string
		got, want int
	}{
		{"rows", len(got.rows), commits}, {"events", len(got.events), commits}, {"charges", len(got.charges), charges},
		{"handoffs", len(got.handoffs), commits * charges}, {"mails", len(got.mails), commits * charges}, {"notices", len(got.notices), commits * charges},
	} {
		if c.got != c.want {
			v.violated(t.N, "%d %s, not %d", c.got, c.what, c.want)
		}
	}
	if t.Doomed || len(v.violations) > before {
		return
	}
	if got.events[0].Nonce != got.rows[0].Nonce {
		v.violated(t.N, "its event and its row come from different runs")
	}
	if !isLong {
		return
	}
	trip, notice, charge := got.rows[0], got.notices[0], got.charges[0]
	if trip.Charge != charge.id || trip.Cents != charge.Cents || notice.Charge != charge.id || notice.Mail != got.mails[0].id {
		v.violated(t.N, "the rows %+v and %+v disagree with the provider's %+v and %+v", trip, notice, charge, got.mails[0])
	}
	if got.handoffs[0].key != t.key() {
		v.violated(t.N, "its handoff has the key %q", got.handoffs[0].key)
	}
}
