// Package progress lets a long handler show its work while it runs, such as a model's text as
// it streams. Readers follow it with tasks.Client.Follow, and end with exactly the events
// of the run that committed.
package progress

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/progress"
)

// ErrFull means that an event has over 64 KiB, or would take its task past 100,000 events,
// 16 MiB or 1,000 streams. The event is dropped, and the task may go on without it.
var ErrFull = progress.ErrFull

// Write adds an event to the task's stream of this name. The value is encoded as JSON, unless it
// is a []byte of JSON. Write does not wait for Postgres, and is safe for concurrent use.
//
// A rerun writes its events again. Each is dropped if it equals the stored one in its place.
// Otherwise readers get a reset to that place, and then the new events. So give each parallel
// branch a stream of its own, since their order differs from run to run.
//
// Events that are written with the context of a memo or an effect are stored with that step, and
// a rerun that replays it puts them in the same place. Those of a try that fails are taken back.
//
// Write needs the context of a long handler that has not opened its Tx, and is refused inside
// effect.Transact. All its errors are permanent.
func Write(ctx context.Context, name string, value any) error {
	run := journal.FromContext(ctx)
	if run == nil || run.Caller.Progress == nil {
		return semel.Permanent(errors.New("semel: progress needs the context of a handler from consumer.HandleLong, outside effect.Transact and an undo"))
	}
	encoded, err := encode(value)
	if err != nil {
		return semel.Permanent(fmt.Errorf("semel: an event for stream %q of key %q: %w", text.Clip(name, 40), run.Caller.Identity.Key, err))
	}
	return run.Caller.Progress.Write(ctx, name, encoded)
}

// encode returns one line of JSON, in bytes that the caller cannot change.
func encode(value any) ([]byte, error) {
	encoded, err := canon.Codec{}.Marshal(value)
	if err != nil {
		return nil, err
	}
	if !utf8.Valid(encoded) {
		return nil, errors.New("it is not UTF-8")
	}
	var compact bytes.Buffer
	if err := json.Compact(&compact, encoded); err != nil {
		return nil, fmt.Errorf("a []byte must hold JSON, so give text as a string: %w", err)
	}
	return bytes.Clone(compact.Bytes()), nil
}
