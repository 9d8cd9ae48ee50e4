package admin

import (
	"context"
	"time"

	"github.com/semel/semel/internal/journal"
)

// Limit is the state of an effect.Limit that was used in the last day, summed over all
// its scopes. The tasks that it has parked have the reason "limited".
type Limit struct {
	Name string `json:"name"`
	// Running counts the calls under way. It is 0 for a limit without AtOnce.
	Running int64 `json:"running"`
	// WaitedSeconds adds up how long calls have waited for their turn. A scope's share is
	// forgotten after a day without a call.
	WaitedSeconds float64 `json:"waited_seconds"`
	// ClosedUntil is set while a provider's Retry-After keeps calls back, in any scope.
	ClosedUntil time.Time `json:"closed_until,omitzero"`
}

func (a *Admin) limits(ctx context.Context) ([]Limit, error) {
	records, err := journal.Limits(ctx, a.db)
	limits := make([]Limit, len(records))
	for i, r := range records {
		limits[i] = Limit{Name: r.Name, Running: r.Running, WaitedSeconds: r.WaitedSeconds}
		if r.ClosedUntil != nil {
			limits[i].ClosedUntil = *r.ClosedUntil
		}
	}
	return limits, err
}
