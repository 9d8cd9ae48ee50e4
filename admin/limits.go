package admin

import (
	"context"
	"time"
)

// Limit is a limit on memos and effects that was used in the last day, over all its
// scopes. The tasks that it has parked have the reason "limited".
type Limit struct {
	Name string `json:"name"`
	// Running is the calls that count towards its AtOnce, if it has one.
	Running int64 `json:"running"`
	// WaitedSeconds is how long it has put calls off, in all. A scope's share is
	// forgotten after a day without a call.
	WaitedSeconds float64 `json:"waited_seconds"`
	// ClosedUntil is set while a provider's Retry-After keeps calls back, in any scope.
	ClosedUntil time.Time `json:"closed_until,omitzero"`
}

// Waited is WaitedSeconds as a duration, to a tenth of a second.
func (l Limit) Waited() time.Duration {
	const most = 200 * 365 * 24 * time.Hour // Many waits at once can add up to more than a Duration holds.
	return time.Duration(min(l.WaitedSeconds, most.Seconds()) * float64(time.Second)).Round(100 * time.Millisecond)
}

func (a *Admin) limits(ctx context.Context) ([]Limit, error) {
	records, err := a.store.Limits(ctx)
	limits := make([]Limit, len(records))
	for i, r := range records {
		limits[i] = Limit{Name: r.Name, Running: r.Running, WaitedSeconds: r.WaitedSeconds}
		if r.ClosedUntil != nil {
			limits[i].ClosedUntil = *r.ClosedUntil
		}
	}
	return limits, err
}
