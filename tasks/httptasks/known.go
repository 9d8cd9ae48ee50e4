package httptasks

import (
	"slices"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/task"
)

// checkReach refuses a key whose task came on a subject that is not allowed, or as a request.
// If the key is not known, a later check may yet refuse it.
func (c *call) checkReach() (known bool, problem *request.Problem) {
	uses, problem := c.firstUses(false)
	if problem != nil || len(uses) == 0 {
		return false, problem
	}
	if slices.ContainsFunc(uses, func(u use) bool { return u.subject != "" && c.allows(u.subject) }) {
		return true, nil
	}
	rules, problem := c.rulesOf(uses)
	if problem != nil {
		return true, problem
	}
	for _, u := range uses {
		forbidden := func(r task.ContentRule) bool { return !c.allows(r.Pattern) }
		// Its subject was not recorded, and is one of those that its consumer takes.
		if routes := rules[u.consumer]; u.subject == "" && len(routes) > 0 && !slices.ContainsFunc(routes, forbidden) {
			return true, nil
		}
	}
	return true, &request.Problem{Code: request.CodeSubjectForbidden, Detail: "This key is not that of a task on one of the subjects that are served here."}
}

func (c *call) allows(s string) bool { return subject.AnyCovers(c.cfg.Subjects, s) }

// firstUses leaves out the hops that the key was handed on to, unless nothing else is known of it.
func (c *call) firstUses(withPayload bool) ([]use, *request.Problem) {
	ctx, cancel := c.bounded()
	defer cancel()
	var uses []use
	var err error
	pace.Aside(func() { uses, err = readUses(ctx, c.server.DB(), c.scope, c.key, withPayload) })
	if err != nil {
		return nil, c.failed(err)
	}
	if slices.ContainsFunc(uses, func(u use) bool { return u.hop == "" }) {
		uses = slices.DeleteFunc(uses, func(u use) bool { return u.hop != "" })
	}
	return uses, nil
}

func (c *call) rulesOf(uses []use) (map[string][]task.ContentRule, *request.Problem) {
	ctx, cancel := c.bounded()
	defer cancel()
	rules, err := task.ContentRules(ctx, c.server.DB(), pg.ColumnOf(uses, func(u use) string { return u.consumer }))
	if err != nil {
		return nil, c.failed(err)
	}
	return rules, nil
}

// likeness is how a task compares with what its key was used for. Of several uses, the highest counts.
type likeness int

const (
	// unused means that Postgres does not know the key.
	unused likeness = iota
	// otherUse is a task on another subject, or a request.
	otherUse
	same
	// undecided means that only its worker can tell.
	undecided
	otherContent
)

// compare judges a task as its workers will. It answers a reused key with a problem.
func (c *call) compare(payload []byte) (likeness, *request.Problem) {
	uses, problem := c.firstUses(true)
	if problem != nil || len(uses) == 0 {
		return unused, problem
	}
	rules, problem := c.rulesOf(uses)
	if problem != nil {
		return unused, problem
	}
	verdict := unused
	problem = c.parse(max(len(payload), len(uses[0].payload)), func() {
		for _, u := range uses {
			verdict = max(verdict, u.compare(c.subject, payload, rules[u.consumer]))
		}
	})
	if verdict == otherUse || verdict == otherContent {
		return verdict, request.Conflict()
	}
	return verdict, problem
}

func (u use) compare(on string, payload []byte, rules []task.ContentRule) likeness {
	rule, handled := ruleFor(on, rules)
	switch {
	case u.subject == "" && !handled, u.subject != "" && u.subject != text.Safe(on):
		return otherUse
	case u.hop != "":
		return same // The first hop is purged, and nothing is left to compare with.
	}
	// A payload that is not JSON has a fingerprint too.
	if u.queued {
		u.stored.Fingerprint, _ = canon.Fingerprint(on, u.payload, rule.Fields...)
	}
	fingerprint, _ := canon.Fingerprint(on, payload, rule.Fields...)
	switch {
	case !u.stored.Differs(fingerprint):
		return same
	case rule.OwnForm:
		return undecided
	}
	return otherContent
}

// ruleFor picks the handler that a worker would: the one with the most specific pattern.
func ruleFor(on string, rules []task.ContentRule) (rule task.ContentRule, handled bool) {
	for _, r := range rules {
		if subject.Covers(r.Pattern, on) && (!handled || subject.Compare(r.Pattern, rule.Pattern) < 0) {
			rule, handled = r, true
		}
	}
	return rule, handled
}
