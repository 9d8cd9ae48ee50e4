package effect

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/schema"
)

// encode returns a value as it is stored. With a [canon.Loss], that is the rest of it.
func encode[T any](value T) ([]byte, error) {
	data, err := canon.Store(value)
	if len(data) > schema.MaxValue {
		return nil, fmt.Errorf("it is %d bytes, and the limit is %d", len(data), schema.MaxValue)
	}
	return data, err
}

// unfit says why the ledger could not give back what a call would give it, as far as
// the types tell.
func (e Effect[In, Out]) unfit() error {
	if err := canon.AlwaysLost(reflect.TypeFor[Out]()); err != nil {
		return fmt.Errorf("its output: %w", err)
	}
	for _, path := range e.Fields {
		if !canon.CanHave(reflect.TypeFor[In](), path) {
			return fmt.Errorf("it lists %q in Fields, but %s has no such JSON member, so calls that differ in it would count as the same",
				path, reflect.TypeFor[In]())
		}
	}
	return nil
}

// refusedOutput is stored in place of an output that would not come back whole. The
// call is done all the same, and Rest is what a person has to make another output from.
type refusedOutput struct {
	Why  string          `json:"semel_refused"`
	Rest json.RawMessage `json:"rest,omitempty"`
}

func encodeOutput[Out any](out Out) []byte {
	data, err := encode(out)
	if err != nil {
		data, _ = json.Marshal(refusedOutput{Why: err.Error(), Rest: data}) // Rest has just been encoded.
	}
	return data
}

func loadOutput[Out any](stored []byte) (out Out, err error) {
	var refused refusedOutput
	if bytes.HasPrefix(stored, []byte(`{"semel_refused":`)) && json.Unmarshal(stored, &refused) == nil {
		return out, errors.New(refused.Why)
	}
	return canon.Load[Out](stored)
}
