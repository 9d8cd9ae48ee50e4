package semel

import (
	"errors"
	"fmt"
)

// Errors about a key. Match them with [errors.Is]: what is returned wraps them
// and names the key and the cause.
var (
	// ErrNoKey means that a message, request or context has no key.
	ErrNoKey = errors.New("no idempotency key")
	// ErrInvalidKey means that a key, scope, hop or lineage breaks the rules
	// given at [Identity].
	ErrInvalidKey = errors.New("invalid idempotency key")
	// ErrConflict means that the key was first used for other content.
	ErrConflict = errors.New("idempotency key was used for other content")
	// ErrRunning means that the key is being worked on elsewhere. Ask again.
	ErrRunning = errors.New("task is running elsewhere")
	// ErrParked means that the task is stored and unfinished: it waits for a
	// retry, or is held or dead until an operator acts.
	ErrParked = errors.New("task is parked")
	// ErrGivenUp means that the task was abandoned or discarded, or has expired.
	// That is final, and there is no result.
	ErrGivenUp = errors.New("task was given up")
	// ErrExpired means that the task had not begun by its [HeaderExpires], and never ran.
	// It wraps ErrGivenUp.
	ErrExpired = fmt.Errorf("%w: it expired before it began", ErrGivenUp)
	// ErrErased means that an operator has erased the result of a task that is
	// done, or the record of an effect's call. Neither is run again.
	ErrErased = errors.New("its result was erased, and it does not run again")
)
