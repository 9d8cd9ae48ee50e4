package journal

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/pg"
)

// maxFailure bounds the stored text of a failure, and the values that errors.As can find in it.
const maxFailure = 256 << 10

// failure is the error of a step that did nothing, as the handler gets it. It is
// either fresh, and wraps the real error, or replayed from its record.
type failure struct {
	record   failureRecord
	replayed bool
	// cause is the real error, or for a replay only its class.
	cause error
	// trailAt and branch say where the run met it.
	trailAt int
	branch  *branch

	mu     sync.Mutex
	traits traits
	// onChange is called when errors.Is has found what traits did not have.
	onChange func()
}

// traits is what a handler can learn from an error, besides its text.
type traits struct {
	Class semel.Class   `json:"class"`
	Wait  time.Duration `json:"wait,omitempty"`
	// Is has the errors that it matches, by identityOf.
	Is map[string]bool `json:"is,omitempty"`
	// As has the first error of each type in it, if JSON keeps all of that.
	As map[string]json.RawMessage `json:"as,omitempty"`
}

func newFailure(at place, name string, cause error) *failure {
	text := cause.Error()
	f := &failure{cause: cause, traits: traits{Is: map[string]bool{}, As: map[string]json.RawMessage{}}, record: failureRecord{
		ID: pg.NewToken(), Name: name, At: at, State: failureOpen, Text: []byte(text[:min(len(text), maxFailure)]),
	}}
	f.traits.Class, f.traits.Wait = semel.Classify(cause)
	seen, room := map[reflect.Type]bool{}, maxFailure
	walk(cause, func(err error) {
		f.traits.Is[identityOf(err)] = true
		if kind := reflect.TypeOf(err); !seen[kind] {
			seen[kind] = true
			if data := wholeJSON(err); data != nil && len(data) <= room {
				f.traits.As[nameOf(kind)], room = data, room-len(data)
			}
		}
	})
	return f
}

// replayOf takes a record with no traits for a definite failure, as those from schema version 2 are.
func replayOf(record failureRecord) *failure {
	f := &failure{record: record, replayed: true, traits: traits{Class: semel.ClassDefinite}}
	_ = json.Unmarshal(record.Traits, &f.traits)
	plain := errors.New(string(record.Text))
	switch f.traits.Class {
	case semel.ClassPermanent:
		f.cause = semel.Permanent(plain)
	case semel.ClassAbandon:
		f.cause = semel.Abandon(plain)
	case semel.ClassSnooze:
		f.cause = semel.Snooze(f.traits.Wait)
	default:
		f.cause = semel.RetryAfter(f.traits.Wait, plain)
	}
	return f
}

func (f *failure) Error() string { return string(f.record.Text) }
func (f *failure) Unwrap() error { return f.cause }

// Is notes what a fresh failure answers, since an error may have an Is method of its own.
func (f *failure) Is(target error) bool {
	id := identityOf(target)
	matches := !f.replayed && errors.Is(f.cause, target)
	f.mu.Lock()
	known := f.traits.Is[id]
	if !f.replayed && matches != known {
		f.traits.Is[id] = matches
		defer f.onChange()
	}
	f.mu.Unlock()
	return matches || f.replayed && known
}

// As finds a value in a replay.
func (f *failure) As(target any) bool {
	if !f.replayed {
		return false
	}
	data := f.traits.As[nameOf(reflect.TypeOf(target).Elem())]
	return data != nil && json.Unmarshal(data, target) == nil
}

// toStore returns its record, with the traits that it has now.
func (f *failure) toStore() failureRecord {
	f.mu.Lock()
	defer f.mu.Unlock()
	record := f.record
	record.Traits, _ = json.Marshal(f.traits) // Every value in it is JSON already.
	return record
}

// identityOf stands for an error in another process, which has its own copy of each sentinel.
func identityOf(err error) string {
	return digest.Hex("semel/error/v1", fmt.Sprintf("%T", err), fmt.Sprint(err))[:16]
}

func nameOf(kind reflect.Type) string {
	if kind.Kind() == reflect.Pointer {
		return "*" + nameOf(kind.Elem())
	}
	return kind.PkgPath() + "." + kind.Name()
}

// wholeJSON returns nil unless the error comes back from JSON as it is.
func wholeJSON(err error) json.RawMessage {
	data, failed := json.Marshal(err)
	back := reflect.New(reflect.TypeOf(err))
	if failed != nil || json.Unmarshal(data, back.Interface()) != nil || !reflect.DeepEqual(back.Elem().Interface(), err) {
		return nil
	}
	return data
}

// walk visits an error and all that it wraps, in the order of errors.Is.
func walk(err error, visit func(error)) {
	if err == nil {
		return
	}
	visit(err)
	switch wrapper := err.(type) { //nolint:errorlint // This is the unwrapping.
	case interface{ Unwrap() error }:
		walk(wrapper.Unwrap(), visit)
	case interface{ Unwrap() []error }:
		for _, inner := range wrapper.Unwrap() {
			walk(inner, visit)
		}
	}
}
