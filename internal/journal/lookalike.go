package journal

import (
	"context"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// maxCompared is how many of the newest calls with one likeness Close is asked about.
const maxCompared = 1000

// guard adds the look-alike check to an intent. A retry is checked again, since
// a twin may have gone through while this call had done nothing. A resend is
// not: it may have taken effect already.
func (c *call) guard(ctx context.Context, intent *Intent, resend bool) error {
	if c.LookAlike == nil {
		return nil
	}
	r := intent.Record
	exact, err := c.exact(r)
	switch {
	case err != nil && resend:
		return c.hold(r, schema.ReasonEffectUnknown, "LookAlike.Exact: "+err.Error())
	case err != nil:
		return semel.Definite(c.errorf("LookAlike.Exact: %w", err))
	}
	intent.Likeness, intent.Window = LikenessID(c.Name, r.Scope, exact), c.LookAlike.Window
	if resend || r.Approved {
		return nil
	}
	for _, name := range c.FormerNames {
		intent.FormerLikenesses = append(intent.FormerLikenesses, LikenessID(name, r.Scope, exact))
	}
	intent.GuardLimit = maxCompared
	if c.LookAlike.Close == nil {
		intent.GuardLimit = 1 // Any earlier call is a match.
	}
	intent.Guard = func(calls []*Effect) (pg.ID, bool) { return c.findResemblance(ctx, r, calls) }
	return nil
}

func (c *call) exact(r *Effect) (values []string, err error) {
	err = c.run.Contain(func() (err error) {
		values, err = c.LookAlike.Exact(r)
		return err
	})
	return values, err
}

func (c *call) findResemblance(ctx context.Context, r *Effect, calls []*Effect) (resembles pg.ID, hold bool) {
	for _, earlier := range calls {
		if c.isClose(earlier, r) {
			hold = !c.LookAlike.ReportOnly
			c.logResemblance(r, earlier, hold)
			return earlier.ID, hold
		}
	}
	if len(calls) >= maxCompared {
		c.run.warn(ctx, "likeness of "+c.Name, fmt.Errorf(
			"effect %s has %d or more calls with one likeness, and older ones are not compared; give LookAlike.Exact more values or a shorter Window",
			c.Name, maxCompared))
	}
	return pg.ID{}, false
}

// isClose is also true if Close panics.
func (c *call) isClose(earlier, later *Effect) bool {
	isClose := true
	if c.LookAlike.Close != nil {
		_ = c.run.Contain(func() error { isClose = c.LookAlike.Close(earlier, later); return nil })
	}
	return isClose
}

func (c *call) logResemblance(r, earlier *Effect, held bool) {
	c.run.Logger.Warn("semel: a call resembles an earlier one", "effect", c.Name, "key", r.Key, "label", r.Label,
		"earlier_effect", earlier.Name, "earlier_key", earlier.Key, "earlier_label", earlier.Label, "held", held)
}

// holdAsRepeat holds a new call that may be an earlier one under a new name or label.
func (c *call) holdAsRepeat(ctx context.Context, r, earlier *Effect) error {
	if ctx.Err() != nil {
		return c.cancelled(ctx) // The wait for parallel calls was cut short.
	}
	c.logResemblance(r, earlier, true)
	intent := c.newIntent(r)
	intent.Hold, intent.Resembles, c.repeats = true, earlier.ID, earlier.ID
	return c.commitIntent(ctx, intent)
}

func (c *call) heldAsLookAlike(ctx context.Context, r *Effect) error {
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	earlier := "the call with reference " + r.Resembles.String()
	reading, err := readEffect(ctx, c.run.DB, EffectQuery{Want: &Effect{ID: r.Resembles}})
	if err == nil && reading.Record != nil {
		earlier += fmt.Sprintf(", key %q and label %q, of effect %s", reading.Record.Key, reading.Record.Label, reading.Record.Name)
	}
	return &Stop{State: schema.Held, Reason: schema.ReasonLookAlike, Effect: r,
		Err: c.errorf("%w of %s; approve or reject it", ErrHeld, earlier)}
}
