package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
)

// The audit's words. They are no actions for [Admin.Do], which works on records.
const (
	auditPause  = "pause"
	auditResume = "resume"
)

// mostNamed is how many of the names that exist an error lists.
const mostNamed = 50

// Pause is work that is stopped: by an operator, or by an effect's breaker after a run of unknown outcomes.
type Pause struct {
	// Consumer is empty for an effect that is paused in all.
	Consumer string `json:"consumer,omitempty"`
	// At most one of Scope, Subject and Name is set. Name is an effect's. With none, the whole consumer is paused.
	Scope   string `json:"scope,omitempty"`
	Subject string `json:"subject,omitempty"`
	Name    string `json:"name"`

	// Actor, Note and Since are set if an operator has paused it.
	Actor string    `json:"actor,omitempty"`
	Note  string    `json:"note,omitempty"`
	Since time.Time `json:"since,omitzero"`

	// Unknowns is set for a breaker, and Until is then when the next trial call may be made.
	Unknowns int       `json:"unknowns"`
	Until    time.Time `json:"until,omitzero"`
}

// What says what is paused, as in "the scope acme of orders".
func (p Pause) What() string { return p.request().target().String() }

func (p Pause) request() PauseRequest {
	return PauseRequest{Consumer: p.Consumer, Scope: p.Scope, Subject: p.Subject, Effect: p.Name}
}

// PauseRequest says what to pause or resume.
type PauseRequest struct {
	// Consumer is required, except that an Effect without one is paused in all.
	Consumer string
	// At most one of these narrows it. Subject may have the wildcards * and >.
	Scope, Subject, Effect string
	// Force pauses a consumer or an effect that Postgres does not know yet. Without it, such a
	// name is refused as misspelt.
	Force bool
	// DryRun says what would happen, and changes nothing.
	DryRun bool
	// Actor is who acts, and is required. Note is why. Both go to the audit.
	Actor, Note string
}

// PauseResult is what [Admin.Pause] or [Admin.Resume] did, or would do.
type PauseResult struct {
	// What is as in [Pause.What].
	What   string `json:"what"`
	DryRun bool   `json:"dry_run"`
	// Changed is false if it was already paused, or was not paused.
	Changed bool `json:"changed"`
	// Tasks counts the tasks in Postgres that the pause covers. Those in their stream are not among them.
	Tasks int `json:"tasks"`
	// Others is the other pauses that bear on the same consumer, which stand.
	Others []Pause `json:"others"`
}

// Pause stops a consumer, one of its scopes or subjects, or an effect, until [Admin.Resume].
// Within two seconds no copy starts such a task, and a running one starts no new call and is
// parked. No attempt is spent, order is kept, and other work goes on.
func (a *Admin) Pause(ctx context.Context, r PauseRequest) (*PauseResult, error) {
	return a.changePause(ctx, auditPause, r)
}

// Resume ends the one pause that r names.
func (a *Admin) Resume(ctx context.Context, r PauseRequest) (*PauseResult, error) {
	return a.changePause(ctx, auditResume, r)
}

func (a *Admin) changePause(ctx context.Context, action string, r PauseRequest) (*PauseResult, error) {
	if err := r.check(); err != nil {
		return nil, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	p := pause.Pause{Target: r.target(), Actor: r.Actor, Note: r.Note}
	if p.Kind == pause.Subject {
		p.Pattern = subject.Regexp(p.Name)
	}
	doing := action + " " + p.String()
	standing, err := pause.ReadAll(ctx, a.db)
	if err != nil {
		return nil, a.failed(ctx, doing, err)
	}
	result, isPaused := &PauseResult{What: p.String(), DryRun: r.DryRun, Others: []Pause{}}, false
	for _, other := range standing {
		switch {
		case other.Target == p.Target:
			isPaused = true
		case other.Consumer == p.Consumer || other.Consumer == "" || p.Consumer == "":
			result.Others = append(result.Others, shownPause(other))
		}
	}
	if !isPaused && !r.Force {
		if err := a.checkNames(ctx, p.Target); err != nil {
			return nil, err
		}
	}
	if result.Tasks, err = pause.CountTasks(ctx, a.db, p); err != nil {
		return nil, a.failed(ctx, doing, err)
	}
	result.Changed = isPaused == (action == auditResume)
	if r.DryRun {
		return result, nil
	}
	if result.Changed, err = writePause(ctx, a.db, action, p); err != nil {
		return nil, a.failed(ctx, doing, err)
	}
	if action == auditPause {
		err = pause.LeaveLines(ctx, a.db, p)
	}
	return result, a.failed(ctx, "it is paused, but its tasks may hold up the lines of limits; pause it again", err)
}

func (r PauseRequest) check() error {
	narrowed := 0
	for what, value := range map[string]string{
		"consumer": r.Consumer, "scope": r.Scope, "subject": r.Subject, "effect": r.Effect, "actor": r.Actor, "note": r.Note,
	} {
		if err := checkText(what, value); err != nil {
			return err
		}
	}
	for _, name := range []string{r.Scope, r.Subject, r.Effect} {
		narrowed += min(len(name), 1)
	}
	var err error
	switch {
	case strings.TrimSpace(r.Actor) == "" && !r.DryRun:
		return invalid("a pause or a resume needs an actor, for the audit")
	case narrowed > 1:
		return invalid("give only one of a scope, a subject and an effect")
	case r.Consumer == "" && r.Effect == "":
		return invalid("give a consumer, or an effect")
	case r.Subject != "":
		err = subject.CheckPattern(r.Subject)
	case r.Scope != "":
		err = semel.Identity{Key: "-", Scope: r.Scope}.Validate()
	}
	if err != nil {
		return invalid("%v", err)
	}
	return nil
}

func (r PauseRequest) target() pause.Target {
	switch {
	case r.Scope != "":
		return pause.Target{Kind: pause.Scope, Consumer: r.Consumer, Name: r.Scope}
	case r.Subject != "":
		return pause.Target{Kind: pause.Subject, Consumer: r.Consumer, Name: r.Subject}
	case r.Effect != "":
		return pause.Target{Kind: pause.Effect, Consumer: r.Consumer, Name: r.Effect}
	}
	return pause.Target{Kind: pause.Consumer, Consumer: r.Consumer}
}

func shownPause(p pause.Pause) Pause {
	shown := Pause{Consumer: p.Consumer, Actor: p.Actor, Note: p.Note, Since: p.Since}
	switch p.Kind {
	case pause.Scope:
		shown.Scope = p.Name
	case pause.Subject:
		shown.Subject = p.Name
	case pause.Effect:
		shown.Name = p.Name
	case pause.Consumer:
	}
	return shown
}

// checkNames keeps an operator from thinking that something is paused, when a misspelt name has paused nothing.
func (a *Admin) checkNames(ctx context.Context, t pause.Target) error {
	consumers, err := schema.ReadConsumers(ctx, a.db)
	if err != nil {
		return a.failed(ctx, "read the consumers", err)
	}
	var names []string
	for _, c := range consumers {
		switch {
		case c.Stream != "" || t.Kind == pause.Effect:
			names = append(names, c.Name)
		case c.Name == t.Consumer:
			return invalid("the consumer %s has no worker, and cannot keep a request for later; pause its effects instead", c.Name)
		}
	}
	if t.Consumer != "" && !slices.Contains(names, t.Consumer) {
		return unknownName("there is no consumer", t.Consumer, names)
	}
	switch t.Kind {
	case pause.Effect:
		if names, err = readEffectNames(ctx, a.db, t); err == nil && !slices.Contains(names, t.Name) {
			return unknownName("no call is recorded of an effect", t.Name, names)
		}
	case pause.Subject:
		if names, err = readHandledSubjects(ctx, a.db, t.Consumer); len(names) > 0 && len(subject.Intersect(names, []string{t.Name})) == 0 {
			return unknownName("no handler of "+t.Consumer+" takes the subject", t.Name, names)
		}
	case pause.Consumer, pause.Scope:
	}
	return a.failed(ctx, "check the name "+t.Name, err)
}

func unknownName(what, name string, known []string) error {
	list := strings.Join(known[:min(len(known), mostNamed)], ", ")
	switch {
	case len(known) == 0:
		list = "none"
	case len(known) > mostNamed:
		list += fmt.Sprintf(" and %d more", len(known)-mostNamed)
	}
	return invalid("%s %q; those known are: %s. To pause it before it is known, force that", what, text.Clip(name, 100), list)
}

// readPaused lists what operators have paused, and then the effects whose breakers are open.
func (a *Admin) readPaused(ctx context.Context) ([]Pause, error) {
	standing, err := pause.ReadAll(ctx, a.db)
	if err != nil {
		return nil, err
	}
	all := []Pause{}
	for _, p := range standing {
		all = append(all, shownPause(p))
	}
	breakers, err := readBreakers(ctx, a.db)
	return append(all, breakers...), err
}

func (d *doctor) examinePauses(s *Status) {
	var faults []fault
	for _, p := range s.Paused {
		faults = append(faults, fault{p.Actor != "", Warning, "paused",
			fmt.Sprintf("%s paused %s %s ago", p.Actor, p.What(), s.At.Sub(p.Since).Round(time.Second)), "Its tasks wait until `semel resume`."})
	}
	d.report("paused", "pauses", "no operator has paused anything", faults...)
}
