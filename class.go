package semel

import (
	"errors"
	"fmt"
	"time"
)

// Class is what an error says about the work that failed.
type Class int

const (
	// Unclassified is an error with no mark. A handler's is retried, since its
	// transaction was rolled back. An effect's is an unknown outcome.
	Unclassified Class = iota
	// ClassDefinite marks errors from [Definite] and [RetryAfter].
	ClassDefinite
	// ClassPermanent marks errors from [Permanent].
	ClassPermanent
	// ClassUnknown marks errors from [Unknown].
	ClassUnknown
	// ClassSnooze marks errors from [Snooze].
	ClassSnooze
	// ClassAbandon marks errors from [Abandon].
	ClassAbandon
)

// Definite marks err as a failure that certainly did nothing, so that trying
// again is safe. Like the other marks, it returns nil for nil.
func Definite(err error) error { return mark(ClassDefinite, 0, err) }

// RetryAfter is [Definite], with the next attempt no sooner than d from now.
func RetryAfter(d time.Duration, err error) error { return mark(ClassDefinite, d, err) }

// Permanent marks err as a failure that did nothing and that no retry can
// mend. The task is dead at once.
func Permanent(err error) error { return mark(ClassPermanent, 0, err) }

// Unknown marks err as a failure after which the work may or may not have been
// done. A task that returns it is held for a person.
func Unknown(err error) error { return mark(ClassUnknown, 0, err) }

// Snooze returns an error that rolls the task back and runs it again after d,
// without spending an attempt.
func Snooze(d time.Duration) error { return mark(ClassSnooze, d, fmt.Errorf("snoozed for %s", d)) }

// Abandon marks err as the reason to give the task up for good. The worker
// then undoes the task's effects, newest first.
func Abandon(err error) error { return mark(ClassAbandon, 0, err) }

// Classify returns the class of err, and the wait that it asks for. The
// outermost mark counts. Joined errors have a class only if they agree on it,
// except that one unknown among them makes the whole unknown.
func Classify(err error) (Class, time.Duration) {
	for ; err != nil; err = errors.Unwrap(err) {
		switch e := err.(type) { //nolint:errorlint // This loop is the unwrapping.
		case *marked:
			return e.class, e.wait
		case interface{ Unwrap() []error }:
			return classifyJoined(e.Unwrap())
		}
	}
	return Unclassified, 0
}

func classifyJoined(errs []error) (class Class, wait time.Duration) {
	for i, err := range errs {
		c, w := Classify(err)
		switch {
		case c == ClassUnknown:
			return ClassUnknown, 0
		case i == 0:
			class = c
		case c != class:
			class = Unclassified
		}
		wait = max(wait, w)
	}
	return class, wait
}

type marked struct {
	class Class
	wait  time.Duration
	err   error
}

func mark(class Class, wait time.Duration, err error) error {
	if err == nil {
		return nil
	}
	return &marked{class: class, wait: max(wait, 0), err: err}
}

func (m *marked) Error() string { return m.err.Error() }
func (m *marked) Unwrap() error { return m.err }
