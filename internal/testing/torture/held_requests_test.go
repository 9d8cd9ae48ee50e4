package main

import (
	"testing"
	"time"
)

func TestTheCheckerSeesARequestHeldThoughItsOutcomeWasNotInDoubt(t *testing.T) {
	type trace struct {
		try       heldTry
		calls     intents
		failovers []span
	}
	const moment = 10 * time.Millisecond
	began := time.Now()
	// An outage keeps the request waiting. Then its sender is killed, between the intent and the outcome.
	sent := began.Add(5 * lease)
	sound := func() trace {
		return trace{try: heldTry{waited: span{began, sent.Add(lease)}}, calls: intents{stored: 1, open: 1, first: sent}}
	}
	all := func(changes ...func(*trace)) func(*trace) {
		return func(c *trace) {
			for _, change := range changes {
				change(c)
			}
		}
	}
	heldAt := func(at time.Time) func(*trace) { return func(c *trace) { c.try.waited.to = at } }
	failoverAt := func(at time.Time) func(*trace) {
		return func(c *trace) { c.failovers = []span{{at, at.Add(lease)}} }
	}
	noOutage := func(c *trace) { c.try.waited.from = sent }
	noRecord := func(c *trace) { c.calls = intents{} }
	settledInTheEnd := func(c *trace) { c.calls.open = 0 }
	settledBefore := func(c *trace) { c.calls.open, c.try.settled = 0, 1 }
	secondIntent := func(c *trace) { c.calls.stored++ }
	forNow := func(c *trace) { c.try.forNow = true }
	soon := heldAt(sent.Add(moment))

	judge := func(v *verdict, c trace) { v.judgeHeldRequest("tip-0", c.try, c.calls, c.failovers) }
	tryDamage(t, sound, judge, map[string]damage[trace]{
		"a frozen sender reports late":          {settledInTheEnd, ""},
		"the call after a withdrawn intent":     {all(settledBefore, secondIntent), ""},
		"a slow intent used up the call's time": {soon, ""},
		"the proxy cannot read its own outcome": {all(soon, settledInTheEnd, forNow), ""},
		"a failover lost the intent":            {all(noRecord, failoverAt(sent)), ""},
		"a failover lost the outcome":           {all(settledBefore, failoverAt(sent)), ""},

		"no record":                       {noRecord, needlessHold},
		"no record, after a failover":     {all(noRecord, failoverAt(began.Add(-2*lease))), needlessHold},
		"no record yet":                   {heldAt(sent.Add(-moment)), needlessHold},
		"settled before the try":          {settledBefore, needlessHold},
		"settled, and held for now":       {all(settledBefore, forNow), needlessHold},
		"its sender is at work":           {all(soon, settledInTheEnd), needlessHold},
		"an answer is taken for unknown":  {all(soon, noOutage), needlessHold},
		"held at once, during a failover": {all(soon, noOutage, failoverAt(sent)), needlessHold},
	})
}
