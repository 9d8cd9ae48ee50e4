package effect

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/text"
)

// check finds the mistakes in a declaration.
func (e Effect[In, Out]) check() error {
	if err := text.CheckName("Effect.Name", e.Name); err != nil {
		return err
	}
	for _, name := range e.FormerNames {
		if err := text.CheckName("a former name of effect "+e.Name, name); err != nil {
			return err
		}
	}
	switch {
	case e.Call == nil:
		return fmt.Errorf("semel: effect %s has no Call", e.Name)
	case e.KeyWindow < 0 || e.Timeout < 0 || e.Settle < 0 || e.PauseAfter < 0:
		return fmt.Errorf("semel: effect %s has a negative KeyWindow, Timeout, Settle or PauseAfter", e.Name)
	case e.LookAlike != nil && (e.LookAlike.Exact == nil || e.LookAlike.Window <= 0):
		return fmt.Errorf("semel: the LookAlike of effect %s needs Exact and a Window", e.Name)
	}
	return journal.Limit(e.Limit).Check()
}

// binding turns an effect's typed functions into functions of records.
type binding[In, Out any] struct {
	Effect[In, Out]
	// live is the input that Do was given, and encoded its JSON. Abandon has none.
	live    *In
	encoded []byte
}

// settings is the part of a spec that a call shares with its undo.
func (b *binding[In, Out]) settings() journal.Spec {
	return journal.Spec{
		Name: b.Name, PauseAfter: cmp.Or(b.PauseAfter, 5),
		Timeout: min(cmp.Or(b.Timeout, 30*time.Second), pace.Longest), Settle: min(cmp.Or(b.Settle, time.Minute), pace.Longest),
	}
}

func (b *binding[In, Out]) spec() journal.Spec {
	s := b.settings()
	s.FormerNames, s.Fields, s.KeyWindow, s.Call = b.FormerNames, b.Fields, b.KeyWindow, b.call
	s.Limit, s.OutputShape = journal.Limit(b.Limit), canon.OutputShape[Out]
	if b.AssumeDone {
		s.Assumed, _ = json.Marshal(*new(Out)) // Without it, the task is held.
	}
	if b.Lookup != nil {
		s.Lookup = b.lookup
	}
	if b.Cleanup != nil {
		s.Cleanup = b.cleanup
	}
	if b.Undo != nil {
		s.Undo = b.undo
	}
	if b.LookAlike != nil {
		s.LookAlike = &journal.LookAlike{Exact: b.exact, Window: b.LookAlike.Window, ReportOnly: b.LookAlike.ReportOnly}
		if b.LookAlike.Close != nil {
			s.LookAlike.Close = b.isClose
		}
	}
	return s
}

// input returns the recorded input. If that is what the live one encodes to, it
// is the live one itself, with the fields that JSON leaves out. It fails before
// any call is made, so its error is definite.
func (b *binding[In, Out]) input(r *journal.Effect) (In, error) {
	if b.isLive(r.Input) {
		return *b.live, nil
	}
	in, err := canon.Load[In](r.Input)
	if err != nil {
		return in, semel.Definite(fmt.Errorf("the recorded value does not decode: %w", err))
	}
	return in, nil
}

// reencode returns a recorded input as it would be written now, if it were the live one.
func (b *binding[In, Out]) reencode(recorded []byte) ([]byte, error) {
	return canon.Rewrite[In](recorded, b.encoded)
}

func (b *binding[In, Out]) isLive(recorded []byte) bool {
	if b.live == nil || bytes.Equal(recorded, b.encoded) {
		return b.live != nil
	}
	rewritten, _ := b.reencode(recorded) // What does not decode is not the live input.
	return bytes.Equal(rewritten, b.encoded)
}

func (b *binding[In, Out]) call(ctx context.Context, r *journal.Effect) ([]byte, error) {
	in, err := b.input(r)
	if err != nil {
		return nil, err
	}
	out, err := b.Call(ctx, r.ID.String(), in)
	if err != nil {
		return nil, err
	}
	return encodeOutput(out), nil
}

func (b *binding[In, Out]) lookup(ctx context.Context, r *journal.Effect) ([]byte, journal.Status, error) {
	in, err := b.input(r)
	if err != nil {
		return nil, journal.Unknown, err
	}
	out, status, err := b.Lookup(ctx, r.ID.String(), in)
	if err != nil || status != Done {
		return nil, journal.Status(status), err
	}
	return encodeOutput(out), journal.Done, nil
}

func (b *binding[In, Out]) cleanup(ctx context.Context, r *journal.Effect) error {
	in, err := b.input(r)
	if err != nil {
		return err
	}
	return b.Cleanup(ctx, r.ID.String(), in)
}

func (b *binding[In, Out]) exact(r *journal.Effect) ([]string, error) {
	in, err := b.input(r)
	if err != nil {
		return nil, err
	}
	return b.LookAlike.Exact(in), nil
}

func (b *binding[In, Out]) isClose(earlier, later *journal.Effect) bool {
	first, firstErr := b.input(earlier)
	second, secondErr := b.input(later)
	return firstErr != nil || secondErr != nil || b.LookAlike.Close(first, second) // In doubt, it is close.
}

// undo has no KeyWindow: the provider's promise was about the call.
func (b *binding[In, Out]) undo(done *journal.Effect) (journal.Spec, error) {
	s := b.settings()
	in, err := b.input(done)
	if err != nil {
		return s, err
	}
	out, err := loadOutput[Out](done.Output)
	if err != nil {
		return s, fmt.Errorf("%w: %w", journal.ErrUnreadable, err)
	}
	null := []byte("null")
	s.Call = func(ctx context.Context, r *journal.Effect) ([]byte, error) {
		return null, b.Undo(ctx, r.ID.String(), in, out)
	}
	if b.UndoLookup != nil {
		s.Lookup = func(ctx context.Context, r *journal.Effect) ([]byte, journal.Status, error) {
			status, err := b.UndoLookup(ctx, r.ID.String(), in, out)
			return null, journal.Status(status), err
		}
	}
	return s, nil
}
