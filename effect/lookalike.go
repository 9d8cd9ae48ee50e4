package effect

import (
	"context"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/ledger"
	"github.com/semel/semel/internal/store"
)

// guard adds the look-alike check to an intent. A retry is checked again, since
// a twin may have gone through while this call had done nothing. A resend is
// not: it may have taken effect already.
func (c *call) guard(intent *store.Intent, resend bool) error {
	if c.exact == nil {
		return nil
	}
	e, r := c.run.Ledger, intent.Record
	err := e.Contain(func() error {
		exact, err := c.exact(r)
		intent.Likeness, intent.Window = store.LikenessID(c.name, r.Scope, exact), c.window
		return err
	})
	switch {
	case err != nil && resend:
		return c.hold(r, store.ReasonEffectUnknown, "LookAlike.Exact: "+err.Error())
	case err != nil:
		return semel.Definite(c.errorf("LookAlike.Exact: %w", err))
	case resend || r.Approved:
		return nil
	}
	intent.Guard = func(calls []*store.Effect) (resembles store.ID, hold bool) {
		for _, earlier := range calls {
			isClose := true // It stays so if Close panics.
			if _ = e.Contain(func() error { isClose = c.close(earlier, r); return nil }); isClose {
				e.Logger.Warn("semel: a call resembles an earlier one", "effect", c.name, "key", r.Key, "label", r.Label,
					"earlier_key", earlier.Key, "earlier_label", earlier.Label, "held", !c.reportOnly)
				return earlier.ID, !c.reportOnly
			}
		}
		return store.ID{}, false
	}
	return nil
}

func (c *call) heldAsLookAlike(ctx context.Context, r *store.Effect) error {
	ctx, cancel := c.run.Borrow(ctx)
	defer cancel()
	earlier := "the call with reference " + r.Resembles.String()
	if reading, err := c.run.Store.ReadEffect(ctx, &store.Effect{ID: r.Resembles}); err == nil && reading.Record != nil {
		earlier += fmt.Sprintf(", key %q and label %q", reading.Record.Key, reading.Record.Label)
	}
	return &ledger.Stop{State: store.Held, Reason: store.ReasonLookAlike, Effect: r,
		Err: c.errorf("%w of %s; approve or reject it", ErrHeld, earlier)}
}
