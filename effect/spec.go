package effect

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/text"
)

// spec is an effect, or its undo, in terms of records.
type spec struct {
	name                       string
	keyWindow, timeout, settle time.Duration
	pauseAfter                 int

	// call returns an empty output if the real one cannot be stored.
	call    func(ctx context.Context, r *store.Effect) ([]byte, error)
	lookup  func(ctx context.Context, r *store.Effect) ([]byte, Status, error)
	cleanup func(ctx context.Context, r *store.Effect) error

	exact      func(r *store.Effect) ([]string, error)
	close      func(earlier, later *store.Effect) bool
	window     time.Duration
	reportOnly bool
}

// declare checks the declaration, and fills in its defaults.
func (e Effect[In, Out]) declare() (spec, error) {
	s := spec{
		name: e.Name, keyWindow: e.KeyWindow, timeout: cmp.Or(e.Timeout, 30*time.Second),
		settle: cmp.Or(e.Settle, time.Minute), pauseAfter: cmp.Or(e.PauseAfter, 5),
	}
	switch err := text.CheckName("Effect.Name", e.Name); {
	case err != nil:
		return s, err
	case e.Call == nil:
		return s, fmt.Errorf("semel: effect %s has no Call", e.Name)
	case e.KeyWindow < 0 || e.Timeout < 0 || e.Settle < 0 || e.PauseAfter < 0:
		return s, fmt.Errorf("semel: effect %s has a negative KeyWindow, Timeout, Settle or PauseAfter", e.Name)
	case e.LookAlike != nil && (e.LookAlike.Exact == nil || e.LookAlike.Window <= 0):
		return s, fmt.Errorf("semel: the LookAlike of effect %s needs Exact and a Window", e.Name)
	}
	return s, nil
}

// spec adds the functions. They get the recorded input; if that is what live
// encodes to, they get live itself, with the fields that JSON leaves out.
func (e Effect[In, Out]) spec(s spec, encoded []byte, live *In) spec {
	input := func(r *store.Effect) (in In, err error) {
		if live != nil && bytes.Equal(r.Input, encoded) {
			return *live, nil
		}
		return in, decode(r.Input, &in)
	}
	stored := func(out Out) []byte {
		if output, err := encode(out); err == nil {
			return output
		}
		return []byte{}
	}
	s.call = func(ctx context.Context, r *store.Effect) ([]byte, error) {
		in, err := input(r)
		if err != nil {
			return nil, err
		}
		out, err := e.Call(ctx, r.ID.String(), in)
		return stored(out), err
	}
	if e.Lookup != nil {
		s.lookup = func(ctx context.Context, r *store.Effect) ([]byte, Status, error) {
			in, err := input(r)
			if err != nil {
				return nil, Unknown, err
			}
			out, status, err := e.Lookup(ctx, r.ID.String(), in)
			return stored(out), status, err
		}
	}
	if e.Cleanup != nil {
		s.cleanup = func(ctx context.Context, r *store.Effect) error {
			in, err := input(r)
			if err != nil {
				return err
			}
			return e.Cleanup(ctx, r.ID.String(), in)
		}
	}
	if guard := e.LookAlike; guard != nil {
		s.window, s.reportOnly = guard.Window, guard.ReportOnly
		s.exact = func(r *store.Effect) ([]string, error) {
			in, err := input(r)
			if err != nil {
				return nil, err
			}
			return guard.Exact(in), nil
		}
		s.close = func(earlier, later *store.Effect) bool {
			a, errA := input(earlier)
			b, errB := input(later)
			return guard.Close == nil || errA != nil || errB != nil || guard.Close(a, b) // In doubt, it is close.
		}
	}
	return s
}

// undoSpec is the undo of a record that is done.
func (e Effect[In, Out]) undoSpec(s spec, done *store.Effect) (spec, error) {
	var in In
	var out Out
	if err := decode(done.Input, &in); err != nil {
		return s, err
	}
	if err := json.Unmarshal(done.Output, &out); err != nil {
		return s, fmt.Errorf("%w: %w", errUnreadable, err)
	}
	null := []byte("null")
	s.keyWindow = 0 // The provider's promise was about the call.
	s.call = func(ctx context.Context, r *store.Effect) ([]byte, error) {
		return null, e.Undo(ctx, r.ID.String(), in, out)
	}
	if e.UndoLookup != nil {
		s.lookup = func(ctx context.Context, r *store.Effect) ([]byte, Status, error) {
			status, err := e.UndoLookup(ctx, r.ID.String(), in, out)
			return null, status, err
		}
	}
	return s, nil
}

// decode fails before any call is made, so its error is definite.
func decode[T any](data []byte, into *T) error {
	if err := json.Unmarshal(data, into); err != nil {
		return semel.Definite(fmt.Errorf("the recorded value does not decode: %w", err))
	}
	return nil
}
