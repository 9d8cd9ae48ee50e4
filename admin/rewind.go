package admin

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
)

// Rewind is what a redrive from a step does to one task. See [Request.From].
type Rewind struct {
	// From is the step's full name, such as "effect charge (deposit)".
	From string `json:"from"`
	// Forgotten names the memos that are made again, and Retried the steps whose
	// failures are no longer replayed.
	Forgotten []string `json:"forgotten,omitempty"`
	Retried   []string `json:"retried,omitempty"`
	// Standing names the calls, transactions, children and messages from there on. Nothing
	// undoes them. A run that comes to one again replays it, and no run has to.
	Standing []string `json:"standing,omitempty"`

	memos, failures, acts []pg.ID
}

// stepRole is what a record of the journal means to a rewind.
type stepRole string

const (
	roleMemo    stepRole = "memo"
	roleShared  stepRole = "shared"  // a memo that another unfinished task has read
	roleFailure stepRole = "failure" // one that a run may replay
	roleAct     stepRole = "act"     // it has changed something, or may have
	roleSignal  stepRole = "signal"  // the end of a wait that took one
	roleMark    stepRole = "mark"    // it only tells where its step is
)

// stepRecord is one thing that the journal has of a step.
type stepRecord struct {
	ID pg.ID
	// Step is the step's id, which differs from ID for a failure.
	Step pg.ID
	// Title is the step's kind and its name, as the journal's errors have it.
	Title  string
	Role   stepRole
	At     time.Time
	Inside []pg.ID
}

// isCalled reports whether name is the step's without its kind, and perhaps without an effect's label.
func (s stepRecord) isCalled(name string) bool {
	kind, rest, _ := strings.Cut(s.Title, " ")
	return rest == name || kind == "effect" && strings.HasPrefix(rest, name+" (")
}

// planRewind takes a task's records, oldest first. It returns a rewind, or why there is none.
func planRewind(records []stepRecord, from string) (*Rewind, string) {
	named := titlesOf(records, func(s stepRecord) bool { return s.Title == from })
	if len(named) == 0 {
		named = titlesOf(records, func(s stepRecord) bool { return s.isCalled(from) })
	}
	switch {
	case len(records) == 0:
		return nil, "it has recorded no step; redrive it from none"
	case len(named) == 0:
		return nil, fmt.Sprintf("it has no step %q, only: %s", from, listed(titlesOf(records, func(stepRecord) bool { return true })))
	case len(named) > 1:
		return nil, fmt.Sprintf("%q names several of its steps; give one of: %s", from, listed(named))
	}
	after := records[startOf(records, named[0]):]
	having := func(role stepRole) []string {
		return titlesOf(after, func(s stepRecord) bool { return s.Role == role })
	}
	if taken := having(roleSignal); len(taken) > 0 {
		return nil, fmt.Sprintf("%s has taken a signal since, which answered what came before it; name a later step, or abandon the task", taken[len(taken)-1])
	}
	if shared := having(roleShared); len(shared) > 0 {
		return nil, fmt.Sprintf("another unfinished task has read %s through semel.WithKey; let that end first", listed(shared))
	}
	ids := map[stepRole][]pg.ID{}
	for _, s := range after {
		ids[s.Role] = append(ids[s.Role], s.ID)
	}
	return &Rewind{
		From: named[0], Forgotten: having(roleMemo), Retried: having(roleFailure), Standing: having(roleAct),
		memos: ids[roleMemo], failures: ids[roleFailure], acts: ids[roleAct],
	}, ""
}

// startOf finds a step's first record. A memo is stored as it ends, so that may be one of a call inside it.
func startOf(records []stepRecord, title string) int {
	own := map[pg.ID]bool{}
	for _, s := range records {
		if s.Title == title {
			own[s.Step] = true
		}
	}
	return slices.IndexFunc(records, func(s stepRecord) bool {
		return s.Title == title || slices.ContainsFunc(s.Inside, func(outer pg.ID) bool { return own[outer] })
	})
}

// titlesOf has each title once.
func titlesOf(records []stepRecord, keep func(stepRecord) bool) (titles []string) {
	seen := map[string]bool{}
	for _, s := range records {
		if keep(s) && !seen[s.Title] {
			seen[s.Title], titles = true, append(titles, s.Title)
		}
	}
	return titles
}

func listed(titles []string) string {
	const most = 30
	if len(titles) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(titles[:most], ", "), len(titles)-most)
	}
	return strings.Join(titles, ", ")
}

// forAudit goes on from the description of a task.
func (r *Rewind) forAudit() string {
	detail := fmt.Sprintf("; from %s, forgetting %s and %s", r.From, text.Count(len(r.memos), "memo"), text.Count(len(r.failures), "failure"))
	if len(r.Standing) > 0 {
		detail += "; these stand: " + listed(r.Standing)
	}
	return detail
}

// rewindRefusal is what keeps a task that could be redriven from being so from a step.
func rewindRefusal(t *Task) string {
	switch {
	case t.aside: // The steps under its key are another task's.
		return "it has never run, so it has no steps"
	case t.Abandoning || t.discarding:
		return "it is being given up, and its handler does not run again"
	}
	return t.noRewind
}
