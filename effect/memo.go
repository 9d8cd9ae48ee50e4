package effect

import (
	"cmp"
	"context"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
)

// Memo returns what fn returned the first time that this task got past a memo of
// this name, and calls fn only if there was no such time. A retry thus sees the
// same model output, and takes the same path. Each memo of a task needs its own
// name, such as "turn-3" in a loop: one that is used twice makes the task dead.
//
// fn may run more than once, if a worker dies before the value is stored, so it
// must change nothing. For that reason an error of fn that is unknown or has no
// mark is definite. If the handler goes on after such an error, later runs get it
// again. The value is stored as JSON, up to
// 8 MiB, and even the first call returns it as decoded from that. A value that
// JSON would not give back whole is refused.
//
// In a task, Memo returns while the value is on its way to Postgres. Later steps
// and the task's ending wait for it. A call that is no step does not, and may
// see a value that a crash then loses.
//
// No new value is made while an effect of the task is unknown, held or paused.
// A model's answer to that error, such as to ask again under another label,
// would otherwise be replayed after the effect has turned out to be done.
func Memo[T any](ctx context.Context, name string, fn func(ctx context.Context) (T, error)) (T, error) {
	return LimitedMemo(ctx, Limit{}, name, fn)
}

// LimitedMemo is [Memo], with fn called only when the limit has room. A replay
// does not ask the limit.
func LimitedMemo[T any](ctx context.Context, limit Limit, name string, fn func(ctx context.Context) (T, error)) (T, error) {
	var fresh T
	return remember(ctx, &fresh, journal.Memo{Name: name, Limit: journal.Limit(limit), Make: func(ctx context.Context) (err error) {
		fresh, err = fn(ctx)
		return err
	}})
}

// remember returns the value that stands for a memo, whose function sets *fresh.
func remember[T any](ctx context.Context, fresh *T, memo journal.Memo) (value T, err error) {
	run, err := journal.Enter(ctx)
	if err != nil {
		return value, err
	}
	if err := cmp.Or(text.CheckName("the memo's name", memo.Name), memo.Limit.Check()); err != nil {
		return value, semel.Permanent(err)
	}
	memo.Encode = func() ([]byte, error) { return encode(*fresh) }
	memo.Read = func(stored []byte) (err error) {
		value, err = canon.Load[T](stored)
		return err
	}
	err = run.Remember(ctx, memo)
	return value, err
}
