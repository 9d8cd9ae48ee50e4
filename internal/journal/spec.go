package journal

import (
	"context"
	"errors"
	"time"
)

// Spec is an effect, or its undo, in terms of records. effect.Effect documents
// the fields. The functions that it leaves out are nil.
type Spec struct {
	Name                       string
	FormerNames                []string
	Fields                     []string
	KeyWindow, Timeout, Settle time.Duration
	PauseAfter                 int
	Limit                      Limit
	// Assumed, if set, is the output of a call that would be held for its unknown outcome.
	Assumed []byte
	// OutputShape, if set, is what a person's output must look like, as canon stores that.
	OutputShape func() []byte

	// Call returns an empty output if the real one cannot be stored.
	Call    func(ctx context.Context, r *Effect) ([]byte, error)
	Lookup  func(ctx context.Context, r *Effect) ([]byte, Status, error)
	Cleanup func(ctx context.Context, r *Effect) error
	// Undo returns the undo of a record that is done.
	Undo func(done *Effect) (Spec, error)

	LookAlike *LookAlike
}

// LookAlike is an effect's guard against one intent under two keys or labels.
type LookAlike struct {
	Exact      func(r *Effect) ([]string, error)
	Close      func(earlier, later *Effect) bool
	Window     time.Duration
	ReportOnly bool
}

// Status is what a lookup found.
type Status int

// These have the values of their namesakes in package effect.
const (
	Unknown Status = iota
	Done
	Absent
	Partial
)

// Package effect exports and documents these.
var (
	ErrUnknown  = errors.New("outcome unknown")
	ErrHeld     = errors.New("held as a look-alike")
	ErrPaused   = errors.New("paused after repeated unknown outcomes")
	ErrRejected = errors.New("rejected")
	ErrUndone   = errors.New("undone")
)

// ErrUnreadable marks the error of an undo whose call's output is of no use.
var ErrUnreadable = errors.New("its output could not be stored or does not decode")
