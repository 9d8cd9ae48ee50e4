package journal

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"reflect"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/redact"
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
	// early is set if it was replayed without waiting for its context to end, as that had at first.
	early bool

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
	// Fields has, of the others, the exported fields that JSON keeps. The error of an SDK
	// has its status there, beside a request that cannot be stored.
	Fields map[string]map[string]json.RawMessage `json:"fields,omitempty"`
	// Net is set if it has a net.Error in it.
	Net *netError `json:"net,omitempty"`
	// Cancelled is set if the handler cancelled the step.
	Cancelled *cancellation `json:"cancelled,omitempty"`
	// EndedAfter is how old the run was, if the handler had ended the step's context or let it expire.
	EndedAfter time.Duration `json:"ended_after,omitempty"`
	// AwaitsEnd is set if a replay must wait for that.
	AwaitsEnd bool `json:"awaits_end,omitempty"`
}

// netError stands in a replay for a net.Error, whose type is not known.
type netError struct {
	text        string
	IsTimeout   bool `json:"timeout"`
	IsTemporary bool `json:"temporary"`
}

func (e netError) Error() string   { return e.text }
func (e netError) Timeout() bool   { return e.IsTimeout }
func (e netError) Temporary() bool { return e.IsTemporary }

func newFailure(at place, name string, cause error) *failure {
	text := redact.Text(cause.Error())
	f := &failure{cause: cause, traits: traits{Is: map[string]bool{}, As: map[string]json.RawMessage{}}, record: failureRecord{
		ID: pg.NewToken(), Name: name, At: at, State: failureOpen, Text: []byte(text[:min(len(text), maxFailure)]),
	}}
	f.traits.Class, f.traits.Wait = semel.Classify(cause)
	f.traits.Fields = map[string]map[string]json.RawMessage{}
	if netErr, ok := errors.AsType[net.Error](cause); ok {
		f.traits.Net = &netError{IsTimeout: netErr.Timeout(), IsTemporary: netErr.Temporary()} //nolint:staticcheck // Handlers still ask it.
	}
	seen, room := map[reflect.Type]bool{}, maxFailure
	walk(cause, func(err error) {
		f.traits.Is[identityOf(err)] = true
		if kind := reflect.TypeOf(err); !seen[kind] {
			seen[kind] = true
			if data := wholeJSON(err); data != nil && len(data) <= room {
				f.traits.As[nameOf(kind)], room = data, room-len(data)
			} else if fields, size := keptFields(err); size > 0 && size <= room {
				f.traits.Fields[nameOf(kind)], room = fields, room-size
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
	if f.traits.Cancelled != nil {
		f.cause = cancelledStep{halt{f.cause}}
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
	into := reflect.ValueOf(target).Elem()
	name := nameOf(into.Type())
	switch {
	case f.traits.As[name] != nil:
		return json.Unmarshal(f.traits.As[name], target) == nil
	case f.traits.Fields[name] != nil:
		return setFields(into, f.traits.Fields[name])
	case f.traits.Net != nil && reflect.TypeFor[netError]().AssignableTo(into.Type()):
		netErr := *f.traits.Net
		netErr.text = f.Error()
		into.Set(reflect.ValueOf(netErr))
		return true
	}
	return false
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

// wholeJSON returns nil unless the value comes back from JSON as it is. What it returns is redacted.
func wholeJSON(value any) json.RawMessage {
	data, err := json.Marshal(value)
	back := reflect.New(reflect.TypeOf(value))
	if err != nil || json.Unmarshal(data, back.Interface()) != nil || !reflect.DeepEqual(back.Elem().Interface(), value) {
		return nil
	}
	return redact.JSON(data)
}

// keptFields returns those exported fields of a struct that JSON keeps whole, and their size.
func keptFields(err error) (fields map[string]json.RawMessage, size int) {
	value := reflect.Indirect(reflect.ValueOf(err))
	if value.Kind() != reflect.Struct {
		return nil, 0
	}
	fields = map[string]json.RawMessage{}
	for field, content := range value.Fields() {
		if !field.IsExported() || content.Kind() == reflect.Interface {
			continue
		}
		if data := wholeJSON(content.Interface()); data != nil {
			fields[field.Name], size = data, size+len(data)
		}
	}
	return fields, size
}

// setFields makes a struct, or a pointer to one, of what keptFields returned. A deploy may have changed its type.
func setFields(into reflect.Value, fields map[string]json.RawMessage) bool {
	if into.Kind() == reflect.Pointer {
		into.Set(reflect.New(into.Type().Elem()))
		into = into.Elem()
	}
	if into.Kind() != reflect.Struct {
		return false
	}
	for field, content := range into.Fields() {
		if data := fields[field.Name]; data != nil && json.Unmarshal(data, content.Addr().Interface()) != nil {
			return false
		}
	}
	return true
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
