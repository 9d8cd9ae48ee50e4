package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/semel/semel"
)

// Halting is an error by which Semel stops a run.
type Halting interface {
	error
	HaltsRun()
}

// HaltsRun implements [Halting].
func (*Stop) HaltsRun() {}

type halt struct{ error }

func (halt) HaltsRun()       {}
func (h halt) Unwrap() error { return h.error }

// cancelledStep is the halt of a step whose context was cancelled.
type cancelledStep struct{ halt }

var halts = []error{ErrWaiting, ErrUnknown, ErrHeld, ErrPaused, ErrLimited, ErrUnreached, ErrLeaseLost}

// Halts reports whether an error stops the run, and so is no failure of a step.
func Halts(err error) bool {
	_, halting := errors.AsType[Halting](err)
	return halting || errors.Is(err, context.Canceled) || haltsUncancelled(err)
}

// haltsUncancelled reports whether an error stops the run for another reason than a cancelled context.
func haltsUncancelled(err error) (halting bool) {
	walk(err, func(err error) {
		switch err.(type) { //nolint:errorlint // walk unwraps.
		case cancelledStep:
		case Halting:
			halting = true
		}
	})
	return halting || slices.ContainsFunc(halts, func(target error) bool { return errors.Is(err, target) })
}

// cutShort marks the error of a step whose context was cancelled, whatever the cause is called.
func cutShort(ctx context.Context, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return cancelledStep{halt{err}}
	}
	return err
}

func notTaken(ctx context.Context, name string) error {
	return cutShort(ctx, semel.Definite(fmt.Errorf("semel: %s was not made: %w", name, context.Cause(ctx))))
}
