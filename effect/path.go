package effect

import (
	"context"

	"github.com/semel/semel/internal/journal"
)

// MustReturn reports whether an error is Semel's way of stopping the run: the task
// waits, is limited, paused, held or cancelled, or its worker is shutting down. Return
// such an error. Any other error of a step is a failure that did nothing, which a loop
// may show to its model and go on from.
func MustReturn(err error) bool { return journal.Halts(err) }

// AnyOrder returns a context whose calls, transactions and messages may be made while
// some of an earlier run have yet to be reached. It is for a loop over a map. The task
// still cannot end until it has reached them all.
func AnyOrder(ctx context.Context) context.Context { return journal.AnyOrder(ctx) }
