package main

import (
	"fmt"
	"io"
	"runtime"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/semel/semel/internal/testing/meddle"
)

type summary struct {
	settings                    settings
	faults                      []*fault
	verdict                     verdict
	underFaults, healing, total time.Duration
}

// print writes Markdown.
func (s *summary) print(out io.Writer, r *rig) {
	line := func(format string, args ...any) { _, _ = fmt.Fprintf(out, format+"\n", args...) }
	v, p := s.verdict, r.provider
	line("`go run ./internal/testing/torture -tasks %d -faults %d -seed %d`", s.settings.tasks, s.settings.faults, s.settings.seed)
	line("\n%d worker processes, a lease of %s, three NATS %s nodes, %d cores.", workerCount, lease, server.VERSION, runtime.NumCPU())
	line("\n| Fault | Fired | Evidence |\n|---|---:|---|")
	for _, k := range s.settings.planned() {
		var fired, seen int
		for _, f := range s.faults {
			if f.kind == k {
				fired, seen = fired+min(f.seen, 1), seen+f.seen
			}
		}
		line("| %s | %d | %d %s |", k.name, fired, seen, k.evidence)
	}
	line("\n| Result | |\n|---|---|")
	line("| Tasks | %d: %d batch, %d group, %d single, %d long, %d ordered; %d of them made to fail for good |",
		v.tasks, v.byMode[batch], v.byMode[group], v.byMode[each], v.byMode[long],
		v.byMode[orderedEach]+v.byMode[orderedGroup]+v.byMode[orderedLong], v.doomed)
	line("| Tasks that wait for children and a signal | %d approved, %d denied, %d expired, %d cancelled |",
		v.claims[meddle.Approved], v.claims[meddle.Denied], v.claims[meddle.Expired], v.claims[meddle.Cancelled])
	line("| Duplicates from the producer | %d |", int(r.feed.copies.Load())-v.tasks)
	p.mu.Lock()
	defer p.mu.Unlock()
	line("| Calls to the provider | %d: %d refused, %d unanswered, %d turned away after the settle time; and %d lookups |",
		p.calls, p.refused, p.unanswered, p.late, p.lookups)
	line("| Checked | %d rows, %d events, %d handoffs, %d charges, %d mails; the order of %d rows |", v.rows, v.events, v.handoffs, v.charges, v.mails, v.ordered)
	line("| Second copies of an event, from a relay frozen past a 100 ms duplicate window | %d |", v.excused)
	line("| Time | %.0f s under faults, %.0f s to finish once healed, %.0f s with the check |", s.underFaults.Seconds(), s.healing.Seconds(), s.total.Seconds())
	line("| **Tasks lost, done twice or out of order** | **%d violations** |", len(v.violations))
}
