package probe

import "context"

// Call is where an effect's or a memo's function is about to be called. Only a Meddler hears of it.
const Call Step = "call"

// Meddler is what a drill does to the steps of long handlers. The zero value does nothing.
type Meddler struct {
	// Fail is asked at each Call. Its error takes the place of the function's.
	Fail func(Event) error
	// Reruns stops a run after each new step that has succeeded, as a wait would.
	Reruns bool
	// Hurries has AfterMemo and AfterOutcome reported when the handler would go on with no
	// observer. The write may then be sent and not yet stored.
	Hurries bool
}

type meddlerKey struct{}

// WithMeddler returns a context under which m meddles.
func WithMeddler(ctx context.Context, m Meddler) context.Context {
	return context.WithValue(ctx, meddlerKey{}, m)
}

// Failure returns the error that a drill gives to a call, if any.
func Failure(ctx context.Context, call Event) error {
	if m, _ := ctx.Value(meddlerKey{}).(Meddler); m.Fail != nil {
		call.Step = Call
		return m.Fail(call)
	}
	return nil
}

// Reruns reports whether a drill wants a rerun after each step.
func Reruns(ctx context.Context) bool {
	m, _ := ctx.Value(meddlerKey{}).(Meddler)
	return m.Reruns
}

// AwaitsWrites reports whether an observer takes AfterMemo and AfterOutcome at their word.
func AwaitsWrites(ctx context.Context) bool {
	if ctx.Value(observerKey{}) == nil {
		return false
	}
	m, _ := ctx.Value(meddlerKey{}).(Meddler)
	return !m.Hurries
}
