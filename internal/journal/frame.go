package journal

import (
	"context"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/semel/semel/internal/pg"
)

// frame is a memo or an effect whose function is running. It travels in that
// function's context, so that the steps inside it know where they are.
type frame struct {
	at    place
	outer *frame
	// ofCall is set if it, or one round it, is an effect's.
	ofCall bool
	// withheld is why the function's answer must not be remembered.
	withheld atomic.Pointer[error]
	// failed is set once its function has returned an error.
	failed atomic.Bool
}

type frameKey struct{}

func withFrame(ctx context.Context, at place) (context.Context, *frame) {
	f := &frame{at: at, outer: frameOf(ctx)}
	f.ofCall = f.outer != nil && f.outer.ofCall
	return context.WithValue(ctx, frameKey{}, f), f
}

// enter is withFrame for one of an effect's functions.
func (c *call) enter(ctx context.Context) (context.Context, *frame) {
	ctx, f := withFrame(context.WithoutCancel(ctx), c.frame())
	f.ofCall = true
	return ctx, f
}

func frameOf(ctx context.Context) *frame {
	f, _ := ctx.Value(frameKey{}).(*frame)
	return f
}

// place stands for the frame's try, and those around it. It is zero outside any.
func (f *frame) place() pg.ID {
	if f == nil {
		return pg.ID{}
	}
	return pg.HashID("semel/within/v1", f.at.within.String(), f.at.step.String(), strconv.Itoa(f.at.try))
}

// hasFailed reports whether the frame, or one around it, has failed. The steps inside
// are then taken again by its next try.
func (f *frame) hasFailed() bool {
	return f != nil && (f.failed.Load() || f.outer.hasFailed())
}

// enclosing returns the steps that ctx is inside.
func enclosing(ctx context.Context) (steps []pg.ID) {
	for f := frameOf(ctx); f != nil; f = f.outer {
		steps = append(steps, f.at.step)
	}
	return steps
}

func isInside(ctx context.Context, step pg.ID) bool { return slices.Contains(enclosing(ctx), step) }

// Withhold keeps the memos that ctx is inside from being stored. It is for an
// error that says "not now": a function that swallows it would otherwise have
// its answer to that error replayed for good.
func Withhold(ctx context.Context, why error) {
	for f := frameOf(ctx); f != nil; f = f.outer {
		f.withheld.CompareAndSwap(nil, &why)
	}
}
