package schema

import (
	"time"
)

// The defaults and limits that all public packages share.
const (
	DefaultLease     = 30 * time.Second
	DefaultRetention = 7 * 24 * time.Hour
	MinLease         = 100 * time.Millisecond
)

// Erased stands in place of a value that was erased. It is not JSON, so no
// release can take it for a result: an effect or a memo that has it fails its task, and is not repeated.
const Erased = "(erased by Semel)"

// IsErased reports whether a stored value has been erased.
func IsErased(value []byte) bool { return string(value) == Erased }

// MaxError is the most bytes of an error's text that are stored.
const MaxError = 4096

// MaxValue is the most bytes in a result, a memo, or an effect's input or output.
const MaxValue = 8 << 20
