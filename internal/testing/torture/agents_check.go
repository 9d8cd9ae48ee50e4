package main

import (
	"context"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/testing/programs"
)

// agentTrace is what a generated agent left behind: its result, and the names of its acts.
type agentTrace struct {
	result              string
	calls, rows, events []string
}

func (r *rig) gatherAgents(ctx context.Context, log providerLog) (map[int]*agentTrace, error) {
	traces := map[int]*agentTrace{}
	of := func(n int) *agentTrace {
		if traces[n] == nil {
			traces[n] = &agentTrace{}
		}
		return traces[n]
	}
	for _, to := range []service{lookedUpActs, blindActs} {
		for n, calls := range log[to] {
			for _, call := range calls {
				of(n).calls = append(of(n).calls, call.step)
			}
		}
	}
	var n int
	var text string
	var isResult bool
	rows, _ := r.pool.Query(ctx, `SELECT n, result, true FROM agents UNION ALL SELECT n, name, false FROM notes`)
	_, err := pgx.ForEachRow(rows, []any{&n, &text, &isResult}, func() error {
		if isResult {
			of(n).result = text
		} else {
			of(n).rows = append(of(n).rows, text)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return traces, r.read(ctx, eventsStream, programs.EventSubject, func(m message) { of(m.N).events = append(of(m.N).events, m.Name) })
}

// agentParts is what some agents must have had in them, by its mark in a program's text.
var agentParts = []struct{ mark, name string }{
	{"if(", "a fallback"}, {"retry(", "a retried tool"}, {"approvals(", "a loop of approvals"},
	{"listen(", "a mailbox"}, {"parallel{", "branches"}, {"child(", "a child"}, {"transact(", "a transaction in mid-task"},
	{"is aborted", "a step that they cancelled"},
}

func (v *verdict) judgeAgents(work workload, seen *evidence) {
	having := make([]int, len(agentParts))
	for n, got := range seen.tallies {
		j := work.job(n)
		if j.mode != agent {
			continue
		}
		p, trace := j.program(), seen.agents[n]
		if trace == nil {
			trace = &agentTrace{}
		}
		v.judgeAgent(n, p, *trace, got.rows > 0)
		for i, part := range agentParts {
			having[i] += min(strings.Count(p.Text, part.mark), 1)
		}
	}
	for i, part := range agentParts {
		v.saw("Generated agents with "+part.name, having[i])
	}
	v.saw("Calls of generated agents", seen.log.total(lookedUpActs)+seen.log.total(blindActs))
	v.saw("Providers that recovered once an agent had gone on", len(seen.log[recoveryNotes]))
}

// judgeAgent requires each of the program's acts once, and no other. One that has not ended may lack some.
func (v *verdict) judgeAgent(n int, p programs.Program, got agentTrace, hasEnded bool) {
	doubled, foreign, lost := p.Compare(slices.Concat(got.calls, got.rows, got.events))
	broke := func(broken promise, how string, what any) {
		v.violated(broken, "agent", n, "%s %q; it is %s", how, what, p.Text)
	}
	switch {
	case len(foreign) > 0:
		broke(g9, "it took a second path, with", foreign)
	case len(doubled) > 0 && slices.Contains(got.calls, doubled[0]):
		broke(g4, "it repeated the call", doubled[0])
	case len(doubled) > 0 && slices.Contains(got.rows, doubled[0]):
		broke(g1, "it committed twice", doubled[0])
	case len(doubled) > 0:
		broke(g3, "it sent twice", doubled[0])
	case !hasEnded:
	case got.result != p.Result:
		broke(g9, "it took another path, to the result", got.result)
	case len(lost) > 0:
		broke(g2, "it ended without", lost)
	}
}
