package gateway

import (
	"bytes"
	"slices"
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
	send     action = iota // commit an intent and call the upstream
	attach                 // wait for a call that is running
	await                  // wait to learn whether an answer was delivered
	share                  // give the answer of the request's own key, or of the call that it waited for
	replay                 // give an earlier call's answer, and tell the model so
	hold                   // record the call for a person to approve
	held                   // say that it still waits for that person
	rejected               // say that the person has refused it
	inDoubt                // try the lookup, or say that the outcome is unknown
	conflict               // say that the key belongs to another call
)

type decision struct {
	action action
	record *journal.Effect
}

// decide is the gateway's table of behaviour. fresh is the record that the call
// gets if it is a new one.
func decide(c *call, h *ToolHistory, fresh *journal.Effect) decision {
	// The record of the request's key, or the one that it has been waiting for.
	if own := h.Named; own != nil {
		switch {
		case !bytes.Equal(own.Fingerprint, c.fingerprint):
			return decision{conflict, own}
		case own.State == journal.EffectDone:
			return decision{share, own}
		case running(own):
			return decision{attach, own}
		case unknown(own): // Open is read later, and shows it as running if its lease was renewed in between.
			return decision{inDoubt, own}
		}
	}
	if open := find(h.Open, unknown); open != nil {
		return decision{inDoubt, open}
	}
	if c.key != "" {
		return decision{send, again(h.Named, fresh)}
	}
	if open := find(h.Open, running); open != nil {
		return decision{attach, open}
	}
	switch {
	case beingDelivered(h):
		return decision{action: await}
	case undelivered(h):
		return decision{replay, h.Done}
	case c.rule.marked() && h.Done != nil && h.SinceDone < c.rule.window:
		return decideRepeat(c, h, fresh)
	case h.Last != nil && h.Last.State == journal.EffectFailed && hadNoKey(h.Last):
		return decision{send, again(h.Last, fresh)}
	}
	return decision{send, fresh}
}

// decideRepeat is for a marked tool that is called again within its window.
func decideRepeat(c *call, h *ToolHistory, fresh *journal.Effect) decision {
	switch last := h.Last; {
	case c.rule.policy == policyReplay:
		return decision{replay, h.Done}
	case last.State == journal.EffectHeld:
		return decision{held, last}
	case last.State == journal.EffectRejected:
		return decision{rejected, last}
	case last.State == journal.EffectFailed && last.Approved:
		return decision{send, again(last, fresh)}
	}
	fresh.Resembles = h.Done.ID
	return decision{hold, fresh}
}

// again reuses the record of a call that did nothing, so that a tool which asks
// for more input sees one key in all its rounds.
func again(earlier, fresh *journal.Effect) *journal.Effect {
	if earlier == nil {
		return fresh
	}
	earlier.Input = fresh.Input
	return earlier
}

func running(r *journal.Effect) bool { return r.State == journal.EffectCalling && r.SinceDeadline < 0 }

func unknown(r *journal.Effect) bool {
	return r.State == journal.EffectUnknown || r.State == journal.EffectCalling && !running(r)
}

func beingDelivered(h *ToolHistory) bool {
	return h.Done != nil && h.Delivery == RequestWaiting && h.SinceReady < deliverWithin
}

func undelivered(h *ToolHistory) bool {
	return h.Done != nil && h.Delivery != RequestAnswered && h.SinceDone < replayFor && !h.MovedOn
}

func find(records []*journal.Effect, match func(*journal.Effect) bool) *journal.Effect {
	if i := slices.IndexFunc(records, match); i >= 0 {
		return records[i]
	}
	return nil
}
