package admin

import (
	"context"
	"slices"
)

// CancelPreview is what a cancel would leave as it is.
type CancelPreview struct {
	// Standing is the calls of the task and its children that have no Undo.
	Standing []StandingCall `json:"standing"`
}

// StandingCall is a call with no Undo that was made, or may have been.
type StandingCall struct {
	Reference string `json:"reference"`
	Key       string `json:"key"`
	// What is the effect's name and label.
	What string `json:"what"`
	// State is calling, unknown or done.
	State string `json:"state"`
}

// String says what a cancel means for the call.
func (c StandingCall) String() string {
	fate := map[string]string{"calling": "is in flight, and stands if it lands", "unknown": "may have happened, and stands if so", "done": "is done, and stands"}
	return c.What + " of key " + c.Key + " has no Undo. It " + fate[c.State] + "."
}

// PreviewCancel changes nothing. Give its result as [CancelRequest.Preview].
func (a *Admin) PreviewCancel(ctx context.Context, scope, key string) (*CancelPreview, error) {
	key = a.keyMeant(ctx, key)
	if err := checkAddress(scope, key); err != nil {
		return nil, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	standing, err := readStandingCalls(ctx, a.db, scope, key)
	if err != nil {
		return nil, a.failed(ctx, "preview the cancel of "+key, err)
	}
	return &CancelPreview{standing}, nil
}

// checkPreview refuses a cancel that would leave a call which its preview did not show.
func (a *Admin) checkPreview(ctx context.Context, r CancelRequest) error {
	if r.Preview == nil {
		return nil
	}
	now, err := a.PreviewCancel(ctx, r.Scope, r.Key)
	if err != nil {
		return err
	}
	for _, call := range now.Standing {
		if !slices.ContainsFunc(r.Preview.Standing, func(shown StandingCall) bool { return shown.Reference == call.Reference }) {
			return invalid("the task has gone on since the preview, so it was not cancelled: %s", call)
		}
	}
	return nil
}
