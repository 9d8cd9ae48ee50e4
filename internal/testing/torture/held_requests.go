package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// The proxy and the gateway tell their caller of a hold. With errHeldForNow, it needs no person yet.
var (
	errHeld       = errors.New("the request is held")
	errHeldForNow = fmt.Errorf("%w for now", errHeld)
)

// leastSilence is how long a call must have gone without an outcome before its sender
// counts as gone. It leaves room for the two readings of the clock in an intent.
const leastSilence = lease * 9 / 10

// intents is what the ledger has of the calls under a request's key.
type intents struct {
	// Of those that were stored, the open ones have no definite outcome.
	stored, open int
	first        time.Time
}

func (r *rig) intentsOf(ctx context.Context, key string) (found intents, err error) {
	err = r.pool.QueryRow(ctx, `SELECT coalesce(sum(attempt), 0), count(*) FILTER (WHERE state IN ('calling', 'unknown')),
		coalesce(min(first_sent_at), now()) FROM semel.journal_effects WHERE key = $1`, key).Scan(&found.stored, &found.open, &found.first)
	return found, err
}

// heldTry is a try of a request that was answered with a hold.
type heldTry struct {
	// waited lasts from the start of the request's first try to that answer.
	waited span
	forNow bool
	// settled is how many intents were seen to have their outcome before the try began.
	settled int
}

// watchedRequest is the tries of one key.
type watchedRequest struct {
	key   string
	began time.Time

	mu   sync.Mutex
	held []heldTry
}

// try notes a hold. It looks at the ledger first, since a late outcome leaves no trace of the doubt
// before it: a record's times are those of its statements, which may commit much later.
func (w *watchedRequest) try(ctx context.Context, r *rig, send func() (answer, error)) (answer, error) {
	var settled int
	if time.Since(w.began) > lease/2 { // The first tries must stay in their race.
		looking, cancel := context.WithTimeout(ctx, lease/2)
		if before, err := r.intentsOf(looking, w.key); err == nil { // Postgres may be down.
			settled = before.stored - before.open
		}
		cancel()
	}
	got, err := send()
	if errors.Is(got.err, errHeld) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.held = append(w.held, heldTry{span{w.began, time.Now()}, errors.Is(got.err, errHeldForNow), settled})
	}
	return got, err
}

// judge is called once all work has finished.
func (w *watchedRequest) judge(ctx context.Context, r *rig, v *verdict) error {
	calls, err := r.intentsOf(ctx, w.key)
	if err != nil {
		return err
	}
	for _, try := range w.held {
		v.judgeHeldRequest(w.key, try, calls, r.failovers)
	}
	return nil
}

// judgeHeldRequest requires a call of the request's own that had no outcome during the try. The provider
// answers these calls at once, so only a sender that has been silent for a lease makes that a matter for a person.
func (v *verdict) judgeHeldRequest(key string, try heldTry, calls intents, failovers []span) {
	// A commit whose wait for the standby was cancelled can be read, and then be lost.
	mayBeLost := slices.ContainsFunc(failovers, try.waited.overlaps)
	silentSince := calls.first
	if mayBeLost || calls.open > 0 { // A call that timed out had its time counted from before its intent.
		silentSince = try.waited.from
	}
	var needless string
	switch silence := try.waited.to.Sub(silentSince); {
	case !mayBeLost && (calls.stored == 0 || calls.first.After(try.waited.to)):
		needless = "no call of it had been recorded"
	case !mayBeLost && calls.stored == try.settled:
		needless = "its call had a definite outcome before that try"
	case !try.forNow && silence < leastSilence:
		needless = fmt.Sprintf("its call had gone without an outcome for only %s", silence)
	default:
		return
	}
	v.add(needlessHold, key+" was held, though "+needless)
}
