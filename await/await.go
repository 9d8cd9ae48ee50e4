// Package await lets a long handler wait: for a time, for a signal, for the [Next] message of a
// mailbox, or for children. A signal is a named value that is sent to a task's key from outside, with package
// tasks or `semel signal`. A child is a task that the handler has started with
// [Start].
//
// A wait that cannot end yet returns [ErrWaiting]. Return it. The task is then parked:
// it is kept in Postgres, and holds no goroutine, connection or message. When the wait
// can end, the handler is run again from the top, and its memos, effects and ended
// waits give what they gave before. Each is found by its name. A run
// that comes back to a wait which has given it an answer makes its task dead.
//
// Once a wait has returned ErrWaiting, the task is parked whatever its handler
// returns, and its new effects, memos, messages and waits are refused. To go on with
// other work beside a wait, use [Parallel].
//
// Wait before you open the task's transaction.
package await

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/task"
)

var (
	// ErrWaiting means that the task is parked once its handler returns. That
	// spends no attempt.
	ErrWaiting = journal.ErrWaiting
	// ErrTimeout means that a signal or a message did not come in time. Every later run is told
	// the same, so a handler that returns it makes its task dead.
	ErrTimeout = journal.ErrTimeout
)

// maxOptions is the most options of one First.
const maxOptions = 100

func runFrom(ctx context.Context) (*task.Run, error) {
	run := task.RunFrom(ctx)
	if run == nil || run.Waits == nil {
		return nil, semel.Permanent(errors.New("semel: package await needs the context of a worker's long handler"))
	}
	return run, journal.FromContext(ctx).Usable()
}

// Sleep returns nil once d has passed, by Postgres's clock, since the task first
// came to the sleep of this name.
func Sleep(ctx context.Context, name string, d time.Duration) error {
	_, err := race(ctx, journal.WaitSleep, name, After(d))
	return err
}

// Signal returns the payload of the signal of this name, which may have been sent
// before the task came. The timeout counts from when the task first came to this
// wait, and 0 means none. It is final: a signal that is sent later is refused as
// late. For a deadline that leaves the signal open, use [First].
//
// The payload is JSON, whatever the handler's codec. One that does not decode into T,
// or whose members are not T's, is refused, and the wait goes on. So is null, unless T
// can be nil or is struct{}.
func Signal[T any](ctx context.Context, name string, timeout time.Duration) (T, error) {
	var payload T
	options := []Option{OnSignal(name, &payload)}
	if timeout != 0 {
		options = append(options, After(timeout))
	}
	_, err := race(ctx, journal.WaitSignal, name, options...)
	return payload, err
}

// Option is one of the things that [First] waits for: a [Child], [OnSignal] or [After].
type Option interface{ entry() entry }

type entry struct {
	journal.Runner
	// deliver, if set, is given the payload with which the option has won.
	deliver func(payload []byte) error
	err     error
}

func (e entry) entry() entry { return e }

// After is a timer, which counts from when the task first came to the wait.
func After(d time.Duration) Option { return entry{Runner: journal.Runner{After: d}} }

// OnSignal is the signal of this name. If it wins, its payload is stored in *into,
// unless into is nil.
func OnSignal[T any](name string, into *T) Option {
	shape := canon.ShapeOf[T]()
	check := func(payload []byte) error { return cmp.Or(canon.Decode(payload, new(T)), canon.Fits(shape, payload)) }
	e := entry{Runner: journal.Runner{Signal: name, Shape: shape, Check: check}}
	if into != nil {
		e.deliver = func(payload []byte) error { return canon.Decode(payload, into) }
	}
	if name == "" {
		e.err = semel.Permanent(errors.New("semel: a signal needs a name"))
	}
	return e
}

// First waits for the first of up to 100 options, and returns its index. Every later
// run gets the same winner. The losers are left as they are: a child goes on, and a
// signal can still be sent and waited for.
//
// A child wins however it ends; [Child.Result] then says how.
func First(ctx context.Context, name string, options ...Option) (winner int, err error) {
	if len(options) == 0 || len(options) > maxOptions {
		return -1, semel.Permanent(fmt.Errorf("semel: wait %q has %d options, and needs 1 to %d", name, len(options), maxOptions))
	}
	return race(ctx, journal.WaitFirst, name, options...)
}

func race(ctx context.Context, kind journal.WaitKind, name string, options ...Option) (int, error) {
	run, err := runFrom(ctx)
	if err != nil {
		return -1, err
	}
	runners := make([]journal.Runner, len(options))
	for i, option := range options {
		e := option.entry()
		if e.err != nil {
			return -1, e.err
		}
		runners[i] = e.Runner
	}
	winner, payload, err := run.Waits.Race(ctx, kind, name, runners)
	if err != nil {
		return -1, err
	}
	if deliver := options[winner].entry().deliver; deliver != nil {
		if err := deliver(payload); err != nil {
			return -1, semel.Permanent(fmt.Errorf("semel: signal %q was taken by an earlier run, and no longer decodes: %w", runners[winner].Signal, err))
		}
	}
	return winner, nil
}

// Parallel calls the functions concurrently, waits for them all, and joins their
// errors. When one must wait, the others go on with their effects, memos and waits.
// The task is then parked on all the open waits, and run again when any can end.
func Parallel(ctx context.Context, branches ...func(ctx context.Context) error) error {
	run, err := runFrom(ctx)
	if err != nil {
		return err
	}
	errs := make([]error, len(branches))
	run.Waits.Fork(ctx, len(branches), func(ctx context.Context, i int) {
		errs[i] = errors.New("semel: a branch ended its goroutine")
		errs[i] = run.Engine.Contain(func() error { return branches[i](ctx) })
	})
	return errors.Join(errs...)
}
