package tasks

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/progress"
)

// ErrBadEventID means that [Client.Follow] was given something other than the ID of an [Event].
var ErrBadEventID = errors.New("bad event id")

// EventKind says what an [Event] tells.
type EventKind string

const (
	// EventState means that the task's State has changed. One that lasts very briefly may be missed.
	EventState EventKind = "state"
	// EventProgress adds Value to the end of Stream, where its place is Index.
	EventProgress EventKind = "progress"
	// EventReset cuts Stream to its first Index events. With no Stream it empties them all: the
	// reader's events have been erased, purged, or lost in a restore.
	EventReset EventKind = "reset"
	// EventResult is the last. The phase of its State is [Done] or [GivenUp].
	EventResult EventKind = "result"
)

// Event is one thing that has happened to a task.
type Event struct {
	// ID is where to resume after it, with any Client of the schema.
	ID   string
	Kind EventKind

	Stream string
	Index  int
	// Value is JSON on one line.
	Value json.RawMessage
	State *State
	// More is set if another event follows at once, so that whoever passes them on need not flush.
	More bool
}

// Follow yields the changes of state, the progress and the result of the task with this key.
// afterID is empty, or the ID of the last event that the reader has. A reader that keeps a list
// for each stream, and heeds each [EventReset], ends with exactly what the task has committed.
//
// It ends with an [EventResult] or an error: that of ctx, or of Postgres once that has failed
// for 15 seconds. It goes on waiting for a task that is [Unknown], [Held] or [Dead].
//
// A reader holds no connection while it waits or is slow. The readers of one Client share one poll.
func (c *Client) Follow(ctx context.Context, key, afterID string) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		f := &follower{client: c, key: key, yield: yield}
		if err := f.follow(ctx, afterID); err != nil && !errors.Is(err, errReaderLeft) {
			yield(Event{}, err)
		}
	}
}

var errReaderLeft = errors.New("the reader has left its loop")

// place is what an event's id holds.
type place struct {
	progress.Cursor
	// state is a checksum of the last state that the reader was given.
	state uint32
}

const idFormat = "%x-%x-%x"

func (p place) id() string { return fmt.Sprintf(idFormat, p.Epoch, p.Seq, p.state) }

func parsePlace(id string) (p place, err error) {
	if id == "" {
		return p, nil
	}
	var epoch int32
	_, err = fmt.Sscanf(text.Clip(id, 64), idFormat, &epoch, &p.Seq, &p.state)
	if p.Epoch = int(epoch); err != nil || p.id() != id || p.Epoch < 0 || p.Seq < 0 {
		return p, semel.Permanent(fmt.Errorf("semel: %w %q; give that of an event, or none", ErrBadEventID, text.Clip(id, 64)))
	}
	return p, nil
}

type follower struct {
	client     *Client
	scope, key string
	yield      func(Event, error) bool
	reader     *progress.Reader
	changes    *progress.Subscription
	at         place
	// queued is set while the task was last seen on its way.
	queued bool
}

func (f *follower) follow(ctx context.Context, afterID string) (err error) {
	if f.at, err = parsePlace(afterID); err != nil {
		return err
	}
	if f.scope, err = scopeFor(ctx, f.key); err != nil {
		return err
	}
	f.reader, f.changes = f.client.hub.NewReader(f.scope, f.key, f.at.Cursor), f.client.hub.Subscribe(f.scope, f.key)
	defer f.changes.Close()
	for ended := false; !ended && err == nil; {
		// The wait is outside step, whose frame is large: Go shrinks only a stack that is under a quarter full.
		var stateChanged bool
		if stateChanged, err = f.wait(ctx); err == nil {
			ended, err = f.step(ctx, stateChanged)
		}
	}
	switch {
	case err == nil, errors.Is(err, errReaderLeft):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return fmt.Errorf("semel: follow the task with key %q: %w", f.key, err)
}

// step yields the events of a change. It reads the state before the progress, which
// is stored before a wait or an ending commits. So none is missing when the result is given.
func (f *follower) step(ctx context.Context, stateChanged bool) (ended bool, err error) {
	if !stateChanged {
		return false, f.giveProgress(ctx)
	}
	state, err := f.readState(ctx)
	if err != nil {
		return false, err
	}
	if f.queued = state.Phase == Queued; state.Phase == Running {
		if err := f.giveState(state); err != nil {
			return false, err
		}
	}
	if err := f.giveProgress(ctx); err != nil {
		return false, err
	}
	return state.hasEnded(), f.giveState(state)
}

func (f *follower) wait(ctx context.Context) (stateChanged bool, err error) {
	if !f.queued {
		return f.changes.Wait(ctx)
	}
	// The poll does not look at the outbox, from which a message can be dropped.
	bounded, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	stateChanged, err = f.changes.Wait(bounded)
	if err != nil && bounded.Err() != nil {
		return true, ctx.Err()
	}
	return stateChanged, err
}

func (f *follower) readState(ctx context.Context) (state State, err error) {
	err = persist(ctx, func() error {
		if err := f.client.stateReads.Acquire(ctx, 1); err != nil {
			return err
		}
		defer f.client.stateReads.Release(1)
		ctx, cancel := context.WithTimeout(ctx, progress.Patience)
		defer cancel()
		state, err = f.client.State(ctx, f.key)
		return err
	})
	return state, err
}

func (s *State) hasEnded() bool { return s.Phase == Done || s.Phase == GivenUp }

func (f *follower) giveState(s State) error {
	shown := fmt.Sprintf("%q %q %q %q %q %q %d %t", s.Phase, s.Consumer, s.Behind, s.Reason, s.Error, s.Cancelled, s.Until.UnixMicro(), s.Paused)
	for _, w := range s.Waits {
		shown += fmt.Sprintf(" %q %q %q", w.Name, w.Signals, w.Children)
	}
	kind, sum := EventState, crc32.ChecksumIEEE([]byte(shown))|1 // 0 is for a reader that has had none.
	switch {
	case s.hasEnded():
		kind = EventResult
	case sum == f.at.state:
		return nil
	}
	f.at.state = sum
	return f.give(Event{Kind: kind, State: &s})
}

func (f *follower) giveProgress(ctx context.Context) error {
	for more := true; more; {
		var rows []progress.Row
		err := persist(ctx, func() (err error) {
			rows, more, err = f.reader.Next(ctx)
			return err
		})
		if err != nil {
			return err
		}
		for i, row := range rows {
			event := Event{Kind: EventProgress, Stream: row.Stream, Index: row.Index, Value: row.Value, More: i < len(rows)-1}
			if row.Value == nil {
				event.Kind = EventReset
			}
			f.at.Cursor = row.Cursor
			if err := f.give(event); err != nil {
				return err
			}
		}
	}
	return nil
}

func (f *follower) give(event Event) error {
	if event.ID = f.at.id(); !f.yield(event, nil) {
		return errReaderLeft
	}
	return nil
}

// persist tries a read again while Postgres may be coming back.
func persist(ctx context.Context, read func() error) (err error) {
	try := func() { err = read() }
	pace.Aside(try)
	if !mayPass(err) {
		return err
	}
	backoff, start := pace.NewBackoff(50*time.Millisecond, 2*time.Second), time.Now()
	for mayPass(err) && time.Since(start) < progress.Patience && backoff.Wait(ctx) {
		pace.Aside(try)
	}
	return err
}

func mayPass(err error) bool {
	class, _ := semel.Classify(err)
	return err != nil && class != semel.ClassPermanent && !pg.Misconfigured(err)
}
