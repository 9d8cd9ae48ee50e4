package gateway

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/journal"
)

const (
	// replayFor is how long an answer that did not reach its client is kept for it.
	replayFor = 10 * time.Minute
	// deliverWithin is how long a live gateway takes to say whether an answer
	// reached its client. A client may send its next call sooner than that.
	deliverWithin = 3 * time.Second
)

// action is what a request does next.
type action int

const (
	send       action = iota // call the upstream, under the record if there is one
	attach                   // wait for the answer of a call that is running
	await                    // wait for another caller's call to end, or for an answer to be delivered
	share                    // give the answer of the request's own key, or of the call that it waited for
	replay                   // give an earlier call's answer, and tell the model so
	hold                     // record the call, as a repeat of the record, for a person to approve
	held                     // say that it still waits for that person
	rejected                 // say that the person has refused it
	inDoubt                  // try the lookup, or say that the outcome is unknown
	conflict                 // say that the key belongs to another call
	keyTaken                 // say that the key was used by a caller who looks different
	answerOwed               // say that an equal call's answer is kept for such a caller
	renamed                  // say that the call was made under another of the default names
	stopped                  // say that no call is made, since Postgres has lost commits
)

type decision struct {
	action action
	record *record
}

// decide is the gateway's table of behaviour. The newest record is first.
func (g *gateway) decide(c *call, records []*record) decision {
	var keyed, equal []*record
	for _, r := range records {
		if r.standing = c.standingTo(r); r.standing == stranger {
			continue
		}
		if r.ID == c.joined || c.key != "" && r.Key == c.key && !hadNoKey(r) {
			keyed = append(keyed, r)
		}
		if r.Name == g.Name && bytes.Equal(r.Fingerprint, c.fingerprint) {
			equal = append(equal, r)
		}
	}
	here := func(r *record) bool { return r.Name == g.Name }
	if r := find(keyed, here, isOwn, stands); r != nil {
		return decideOwn(c, r)
	}
	if r := find(keyed, here, stands); r != nil {
		return decision{keyTaken, r}
	}
	if r := find(keyed, stands); r != nil {
		return decision{renamed, r}
	}
	if r := find(equal, unknown); r != nil {
		return decision{inDoubt, r}
	}
	if c.key == "" {
		return decideKeyless(c, equal)
	}
	// A call that did nothing binds its key to no caller.
	failed := find(keyed, here, func(r *record) bool { return r.Scope == c.scope })
	if failed != nil && isOwn(failed) && !bytes.Equal(failed.Fingerprint, c.fingerprint) {
		return decision{conflict, failed}
	}
	return decision{send, failed}
}

// decideOwn is for the record of the request's key, or the one that it has been waiting for.
func decideOwn(c *call, r *record) decision {
	switch {
	case !bytes.Equal(r.Fingerprint, c.fingerprint):
		return decision{conflict, r}
	case done(r):
		return decision{share, r}
	case running(r):
		return decision{attach, r}
	case r.State == journal.EffectUnknown && strings.HasPrefix(r.Error, guardKnowsKey) && c.forwardsKey():
		return decision{send, r}
	}
	return decision{inDoubt, r}
}

func decideKeyless(c *call, equal []*record) decision {
	for _, row := range []struct {
		action action
		record *record
	}{
		{attach, find(equal, isOwn, running)},
		{await, find(equal, isOwn, beingDelivered)},
		{replay, find(equal, isOwn, undelivered)},
		{await, find(equal, running)},
		{await, find(equal, beingDelivered)},
		{answerOwed, find(equal, undelivered)},
	} {
		if row.record != nil {
			return decision(row)
		}
	}
	last := find(equal, isOwn)
	recent := func(r *record) bool { return c.rule.marked() && done(r) && r.sinceChange < c.rule.window }
	if r := find(equal, isOwn, recent); r != nil && c.rule.policy == policyReplay {
		return decision{replay, r}
	}
	if r := find(equal, recent); r != nil {
		return decideRepeat(last, r)
	}
	// A tool that asks for more input sees one reference in all its rounds.
	if last != nil && last.State == journal.EffectFailed && hadNoKey(last) {
		return decision{send, last}
	}
	return decision{action: send}
}

// decideRepeat is for a call that needs a person's approval, since it repeats earlier.
// last is the caller's own last such call.
func decideRepeat(last, earlier *record) decision {
	switch {
	case last == nil:
	case last.State == journal.EffectHeld:
		return decision{held, last}
	case last.State == journal.EffectRejected:
		return decision{rejected, last}
	case last.State == journal.EffectFailed && last.Approved:
		return decision{send, last}
	}
	return decision{hold, earlier}
}

func isOwn(r *record) bool   { return r.standing == own }
func done(r *record) bool    { return r.State == journal.EffectDone }
func running(r *record) bool { return r.State == journal.EffectCalling && r.SinceDeadline < 0 }

func unknown(r *record) bool {
	return r.State == journal.EffectUnknown || r.State == journal.EffectCalling && !running(r)
}

// stands reports whether a call did or may have done something.
func stands(r *record) bool { return done(r) || running(r) || unknown(r) }

func beingDelivered(r *record) bool {
	return done(r) && r.delivery == waiting && r.sinceReady < deliverWithin
}

func undelivered(r *record) bool {
	return done(r) && r.delivery != answered && r.sinceChange < replayFor
}

// find returns the first record that meets all the conditions.
func find(records []*record, conditions ...func(*record) bool) *record {
	for _, r := range records {
		if !slices.ContainsFunc(conditions, func(meets func(*record) bool) bool { return !meets(r) }) {
			return r
		}
	}
	return nil
}
