package journal

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/schema/pause"
)

// pausedRest keeps a task from being taken again at once by a copy that has yet to see its pause end.
const pausedRest = 500 * time.Millisecond

type pausedError struct{ what pause.Target }

func (e pausedError) Error() string {
	return fmt.Sprintf("an operator has paused %s, until `semel resume`", e.what)
}

func (pausedError) Is(target error) bool { return target == ErrPaused }

// StopFor is how a pause stops a task.
func StopFor(p *pause.Pause) *Stop {
	stop := &Stop{
		State: schema.Retrying, Reason: schema.ReasonPaused, Wait: pausedRest, Err: semel.RetryAfter(pausedRest, pausedError{p.Target}), postpones: true,
	}
	if p.Kind == pause.Effect {
		stop.Reason, stop.PausedEffect = schema.ReasonEffectPaused, p.Name
	}
	return stop
}

// heedPauses is asked before a call of the named effect, or with no name before a memo is made.
func (r *Run) heedPauses(ctx context.Context, effect string) *Stop {
	if effect == "" && !r.canBeParked() {
		return nil
	}
	pauses, err := r.Pauses.Current(context.WithoutCancel(ctx))
	if err != nil {
		return Interrupted(semel.Definite(err))
	}
	if p := pauses.OfTask(r.Caller.Identity.Scope, r.Caller.Subject); p != nil && r.canBeParked() {
		return StopFor(p)
	}
	if p := pauses.OfEffect(effect); p != nil {
		return StopFor(p)
	}
	return nil
}

// mayCall returns when neither a pause nor a limit stands in the way of a call or a memo, or with
// a Stop. Without one, the turn must be ended. For the zero Limit it is nil, which may be ended too.
func (r *Run) mayCall(ctx context.Context, effect string, limit Limit) (t *turn, stop *Stop) {
	if stop = r.heedPauses(ctx, effect); stop == nil && limit.Name != "" {
		t, stop = r.takeTurn(ctx, limit)
	}
	if t != nil { // It may have waited.
		stop = r.heedPauses(ctx, effect)
	}
	if stop == nil {
		return t, nil
	}
	t.end(ctx, nil)
	Withhold(ctx, new(*stop)) // A copy, since the caller adds to its error.
	return nil, stop
}
