package main

import (
	"fmt"
	"io"
	"runtime"
	"time"

	"github.com/nats-io/nats-server/v2/server"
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
	v, tasks := s.verdict, r.feed.sent.Load()
	line("`go run ./internal/testing/torture -tasks %d -faults %d -seed %d`", s.settings.tasks, s.settings.faults, s.settings.seed)
	line("\n%d worker processes, a lease of %s, three NATS %s nodes, %d cores.", len(r.workers), lease, server.VERSION, runtime.NumCPU())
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
	line("\n| Work | Count |\n|---|---:|")
	for _, f := range v.features {
		line("| %s | %d |", f.name, f.count)
	}
	line("\n| Result | |\n|---|---|")
	line("| Numbered tasks | %d, or %.0f a second |", tasks, float64(tasks)/s.total.Seconds())
	line("| Generated agents among them | %d, or %.1f%% |", v.agents, 100*float64(v.agents)/float64(tasks))
	for _, f := range v.excuses {
		line("| %s | %d |", f.name, f.count)
	}
	line("| Time | %.0f s under faults, %.0f s to finish once healed, %.0f s with the check |", s.underFaults.Seconds(), s.healing.Seconds(), s.total.Seconds())
	line("| **Broken promises** | **%d violations** |", v.violationCount())
}
