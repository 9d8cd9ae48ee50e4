package journal

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Limit is effect.Limit, which documents it.
type Limit struct {
	Name      string
	PerSecond float64
	Burst     int
	AtOnce    int
	PerScope  bool
}

// ErrLimited is exported and documented by package effect.
var ErrLimited = errors.New("put off by a limit")

const (
	// limitPatience is the longest that a call waits in place. For more, its task is parked.
	limitPatience = 2 * time.Second
	// briefWait is how long any call may. It does not count as waiting, since parking would keep its lane for about as long.
	briefWait = 25 * time.Millisecond
	// maxNestedWait is how much longer a call waits inside another under the same limit.
	maxNestedWait = time.Minute
	// turnSlack is how late a call may start on its turn. A second's turns are spread
	// over a second and this much, so that late calls still keep the limit.
	turnSlack = 50 * time.Millisecond
	// maxMissedTurns keeps a process that is always late from asking for ever.
	maxMissedTurns = 3
	// maxClosure keeps one wrong answer of a provider from stopping every copy for long.
	maxClosure = time.Hour
)

func (l Limit) spacing() time.Duration {
	if l.PerSecond == 0 {
		return 0
	}
	return time.Duration(float64(time.Second+turnSlack) / l.PerSecond)
}

// turn is one call's passage through its limit.
type turn struct {
	run     *Run
	request TurnRequest
	// permit is set while the call counts towards AtOnce.
	permit *permit
	// sharesPermit is set inside another call that has one.
	sharesPermit bool
	// unreported is since when the caller has waited without the limit's total knowing.
	unreported time.Time
	// startAt is when the call was meant to start.
	startAt time.Time
	// inLine is how long its task had stood in the line.
	inLine time.Duration
	// inPlace is set while it counts among the calls that keep their lanes.
	inPlace bool
}

// outerTurn is the key, in the context of a limited call, of its turn.
type outerTurn LimitID

// takeTurn returns when the limit lets the call start, or with a Stop. Without one, the turn must be ended.
func (r *Run) takeTurn(ctx context.Context, limit Limit) (*turn, *Stop) {
	start := time.Now()
	t := &turn{run: r, unreported: start, request: TurnRequest{
		LimitID: LimitID{Name: limit.Name}, AtOnce: limit.AtOnce, Lease: r.LeaseLength, Patience: limitPatience,
		Spacing: limit.spacing(), BurstTime: limit.spacing() * time.Duration(max(limit.Burst-1, 0)),
	}}
	if limit.PerScope {
		t.request.Scope = semel.FromContext(ctx).Scope
	}
	switch outer, nested := ctx.Value(outerTurn(t.request.LimitID)).(*turn); {
	case nested:
		// If the task were parked, its outer call would take the next turn again.
		t.request.Patience += min(t.request.Spacing, maxNestedWait)
		t.sharesPermit = outer.sharesPermit || outer.permit != nil // It would otherwise wait for the call that it is part of.
	case r.canBeParked():
		t.request.Task, t.request.Consumer, t.request.StoredAt = r.Caller.Lease.ID, r.Consumer, r.Caller.StoredAt
		t.request.Patience = briefWait
		defer t.stopWaiting()
	}
	stop := t.await(ctx)
	if stop == nil {
		r.Telemetry.CountLimitWait(ctx, limit.Name, time.Since(start)+t.inLine, t.inLine > 0)
		return t, nil
	}
	t.end(ctx, nil)
	if stop.Line.Name == "" { // A wait in the line is counted when it ends.
		r.Telemetry.CountLimitWait(ctx, limit.Name, time.Since(start)+stop.Wait, true)
	}
	return nil, stop
}

// await asks again if the limit was closed during the sleep, or the sleep overran.
func (t *turn) await(ctx context.Context) *Stop {
	for missed := 0; ; missed++ {
		startAt, stop := t.reserve(ctx)
		if stop != nil {
			return stop
		}
		closed := t.closesBefore(ctx, startAt)
		if !pace.Sleep(ctx, time.Until(startAt)) {
			return t.cutShort(ctx)
		}
		t.unreported = time.Now()
		t.startAt = startAt
		switch {
		case closed && missed >= maxMissedTurns:
			return t.putOff(limitPatience, ErrLimited)
		case !closed && (!t.isLate() || missed >= maxMissedTurns):
			return nil
		}
	}
}

func (t *turn) isLate() bool { return t.request.Spacing > 0 && time.Since(t.startAt) > turnSlack }

// afterIntent returns when a call whose intent is committed may start. Calls that
// one slow commit has held up together would otherwise start together, so a late
// one takes a new turn. It can no longer be put off, and goes at once if none is near.
func (t *turn) afterIntent(ctx context.Context) time.Time {
	if t == nil || !t.isLate() {
		return time.Now()
	}
	t.request.Patience, t.request.Task = 2*limitPatience, pg.ID{}
	answer, err := t.ask(ctx, t.request)
	if err != nil || answer.Verdict != TurnTaken {
		return time.Now()
	}
	return time.Now().Add(answer.Wait)
}

// reserve returns the time at which the call may start.
func (t *turn) reserve(ctx context.Context) (time.Time, *Stop) {
	var answer TurnAnswer
	var err error
	if t.request.AtOnce > 0 && t.permit == nil && !t.sharesPermit {
		answer, err = t.askWithPermit(ctx)
	} else {
		answer, err = t.ask(ctx, t.request)
	}
	switch {
	case err != nil:
		return time.Time{}, Interrupted(semel.Definite(fmt.Errorf("ask the limit %s: %w", t.request.Name, err)))
	case answer.Verdict == TurnTaken:
		t.inLine += answer.InLine
		return time.Now().Add(answer.Wait), nil
	case !t.request.Task.IsZero():
		if isNear := answer.Verdict != TurnBehind && answer.Wait <= limitPatience; isNear && t.startWaiting() {
			return t.reserve(ctx)
		}
		stop := t.putOff(lineFallback, ErrLimited)
		stop.Line = t.request.LimitID
		return time.Time{}, stop
	case answer.Verdict == TurnTooFar:
		return time.Time{}, t.putOff(answer.Wait+rand.N(limitPatience/4), ErrLimited)
	case ctx.Err() != nil:
		return time.Time{}, t.cutShort(ctx)
	}
	return time.Time{}, t.putOff(limitPatience/2+rand.N(limitPatience), ErrLimited)
}

func (t *turn) ask(ctx context.Context, request TurnRequest) (TurnAnswer, error) {
	now := time.Now()
	request.Waited, t.unreported = now.Sub(t.unreported), now
	bounded, cancel := t.run.Borrow(ctx)
	defer cancel()
	return takeTurn(bounded, t.run.DB, request)
}

// closesBefore reports whether a provider's Retry-After has overtaken a turn that
// is far off. It looks just before the turn, so that looking makes no call late.
func (t *turn) closesBefore(ctx context.Context, startAt time.Time) bool {
	if time.Until(startAt) < 2*turnSlack || !pace.Sleep(ctx, time.Until(startAt)-turnSlack) {
		return false
	}
	bounded, cancel := t.run.Borrow(ctx)
	defer cancel()
	closed, err := limitClosed(bounded, t.run.DB, t.request.LimitID, time.Until(startAt))
	return closed && err == nil // The turn was given, and stands unless the opposite is known.
}

func (t *turn) putOff(wait time.Duration, why error) *Stop {
	err := semel.RetryAfter(wait, fmt.Errorf("limit %s: %w", t.request.Name, why))
	return &Stop{State: schema.Retrying, Reason: schema.ReasonLimited, Wait: wait, Err: err, postpones: true}
}

// cutShort spends no attempt, even if it is the handler's own time that has run out.
func (t *turn) cutShort(ctx context.Context) *Stop {
	return t.putOff(limitPatience/2, fmt.Errorf("%w: %w", ErrLimited, context.Cause(ctx)))
}

// within returns the context for the limited call.
func (t *turn) within(ctx context.Context) context.Context {
	if t == nil {
		return ctx
	}
	return context.WithValue(ctx, outerTurn(t.request.LimitID), t)
}

// end gives back the permit. If the call's error asks for a wait, every copy keeps it.
func (t *turn) end(ctx context.Context, failure error) {
	if t == nil {
		return
	}
	closeFor := providersWait(failure)
	if t.permit == nil && closeFor == 0 {
		return
	}
	var token pg.ID
	if t.permit != nil {
		token = t.permit.token
		t.permit.stopRenewing()
		defer t.run.permitQueues.announce(t.request.LimitID)
	}
	bounded, cancel := t.run.Host.Borrow(ctx) // The permit goes back even if one of the run's steps is lost.
	defer cancel()
	woken, err := endTurn(bounded, t.run.DB, t.run.mover(), t.request.LimitID, token, closeFor)
	if woken > 0 {
		t.run.MadeDue()
	}
	if err != nil {
		t.run.Logger.Warn("semel: a limit was not told of a call's end; its permit lapses by itself", "limit", t.request.Name, "error", err)
	}
}

// providersWait is the wait that a semel.RetryAfter asks for, unless Semel itself
// made that for a step inside the call, or replayed it.
func providersWait(err error) time.Duration {
	class, wait := semel.Classify(err)
	_, isOwn := errors.AsType[*Stop](err)
	inner, _ := errors.AsType[*failure](err)
	if class != semel.ClassDefinite || isOwn || inner != nil && inner.replayed {
		return 0
	}
	return min(wait, maxClosure)
}

// Check finds the mistakes in a limit. The zero Limit has none.
func (l Limit) Check() error {
	if l == (Limit{}) {
		return nil
	}
	if err := text.CheckName("Limit.Name", l.Name); err != nil {
		return err
	}
	const oneADay, most, year = 1.0 / 86400, 1_000_000_000, 365 * 86400
	hasRate := l.PerSecond >= oneADay && l.PerSecond <= most
	switch {
	case l.PerSecond != 0 && !hasRate:
		return fmt.Errorf("semel: limit %s has a PerSecond of %g; it must be from one a day to %d", l.Name, l.PerSecond, most)
	case l.Burst < 0 || l.AtOnce < 0 || l.AtOnce > most:
		return fmt.Errorf("semel: limit %s has a negative Burst, or an AtOnce that is not from 0 to %d", l.Name, most)
	case float64(l.Burst) > l.PerSecond*year:
		return fmt.Errorf("semel: limit %s has a Burst, and no PerSecond that would refill it within a year", l.Name)
	}
	return nil
}
