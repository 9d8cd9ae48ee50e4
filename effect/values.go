package effect

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/schema"
)

// encode returns a value as it is stored, and what would not come back of it.
func encode[T any](value T) ([]byte, *canon.Loss, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, nil, err
	}
	if len(data) > schema.MaxValue {
		return nil, nil, fmt.Errorf("it is %d bytes, and the limit is %d", len(data), schema.MaxValue)
	}
	return data, canon.Lost(value, data), nil
}

// reencode returns a recorded value as T would write it today.
func reencode[T any](recorded []byte) ([]byte, error) {
	value, err := canon.Load[T](recorded)
	if err != nil {
		return nil, err
	}
	return json.Marshal(value)
}

// admit encodes the live input, and checks before any call is made that the
// ledger can give back what it is given.
func (b *binding[In, Out]) admit(ctx context.Context) error {
	encoded, loss, err := encode(*b.live)
	if err != nil {
		return semel.Permanent(fmt.Errorf("semel: input of effect %s: %w", b.Name, err))
	}
	b.encoded = encoded
	if err := b.judgeLoss(ctx, "input", loss); err != nil {
		return err
	}
	if err := b.judgeLoss(ctx, "output", canon.AlwaysLost(reflect.TypeFor[Out]())); err != nil {
		return err
	}
	for _, path := range b.Fields {
		if !canon.CanHave(reflect.TypeFor[In](), path) {
			return b.run.Report(ctx, "fields of "+b.Name, fmt.Errorf(
				"effect %s lists %q in Fields, but %s has no such JSON member, so calls that differ in it count as the same",
				b.Name, path, reflect.TypeFor[In]()))
		}
	}
	return nil
}

// judgeLoss refuses to lose a whole value that Undo would then be given.
func (b *binding[In, Out]) judgeLoss(ctx context.Context, role string, loss *canon.Loss) error {
	switch {
	case loss == nil:
		return nil
	case loss.Whole && b.Undo != nil:
		return semel.Permanent(fmt.Errorf("semel: the %s of effect %s, which its Undo needs: %w", role, b.Name, loss))
	}
	return b.run.ReportLoss(ctx, "the "+role+" of effect "+b.Name, loss)
}
