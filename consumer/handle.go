package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/task"
)

// Handle registers a short handler: one that does database work only, in tx. If
// it returns nil, its writes commit with the key, the result and what it emitted.
// Otherwise all of that is rolled back, and the error's class says what follows;
// see [semel.Permanent] and its neighbours. A panic is an error like any other.
//
// The handler may be called more than once for a key, and commits once. So it
// must do nothing that a rollback does not undo: that is for [HandleLong]. tx
// cannot be committed or rolled back, but its savepoints can. The result may be
// 8 MiB when encoded.
//
// The subject may have wildcards, and the most specific handler gets a task.
// Handlers are registered before [Worker.Run], which reports their mistakes.
func Handle[In, Out any](w *Worker, subject string, handler func(ctx context.Context, tx pgx.Tx, task *Task[In]) (Out, error), options ...Option) {
	s := newSettings[In](w, time.Minute, options)
	s.refuse(s.batchSize != 0, "BatchSize is for HandleBatch; use GroupCommit")
	s.refuse(handler == nil, "it is nil")
	w.add(subject, s, s.group, &task.Handler{Short: func(ctx context.Context, tx pgx.Tx, run *task.Run) error {
		task, err := newTask[In](run, s)
		if err != nil {
			return err
		}
		out, err := handler(ctx, tx, &task)
		if err != nil {
			return err
		}
		return setResult(run, s, out)
	}})
}

// HandleBatch registers a short handler that gets many fresh tasks of one scope
// at once, for set-based writes. It returns one result for each, in their order,
// or none at all. To sort them, sort a copy: a batch with results whose slice has
// changed fails. The rules of [Handle] apply, and its context carries the scope
// but no key.
//
// If it fails, the batch is rolled back and run again in halves, until the task
// to blame is alone. Only that one spends an attempt.
func HandleBatch[In, Out any](w *Worker, subject string, handler func(ctx context.Context, tx pgx.Tx, tasks []*Task[In]) ([]Out, error), options ...Option) {
	s := newSettings[In](w, time.Minute, options)
	s.refuse(s.group != 0, "GroupCommit is for Handle; use BatchSize")
	s.refuse(handler == nil, "it is nil")
	w.add(subject, s, cmp.Or(s.batchSize, 500), &task.Handler{Batch: func(ctx context.Context, tx pgx.Tx, runs []*task.Run) error {
		tasks := make([]*Task[In], len(runs))
		for i, run := range runs {
			task, err := newTask[In](run, s)
			if err != nil {
				_ = run.Spoil(err) // That names the task to blame, and fails the batch.
				return nil
			}
			tasks[i] = &task
		}
		lent := slices.Clone(tasks)
		results, err := handler(ctx, tx, lent)
		switch {
		case err != nil || len(results) == 0:
		case len(results) != len(runs):
			err = semel.Permanent(fmt.Errorf("the handler returned %d results for %d tasks", len(results), len(runs)))
		case !slices.Equal(lent, tasks): // Its results may be in either order, and a guess could give a key another's.
			err = semel.Permanent(errors.New("the handler reordered its tasks and returned results; sort a copy of the slice"))
			w.engine.Logger.Warn("semel: a batch is run again in parts", "subject", subject, "error", err)
		}
		for i := 0; err == nil && i < len(results); i++ {
			err = setResult(runs[i], s, results[i])
		}
		return err
	}})
}

// HandleLong registers a handler that may run for minutes, ask models and call
// other services, through package effect. It holds a lease and no connection,
// until it asks for [LongTask.Tx]. Its context ends if the lease is lost, and a
// handler that has lost it commits nothing.
//
// Errors mean what they do for [Handle], with one exception. A timeout or a lost
// connection that comes from no effect, no memo and not from Postgres may hide
// a call that took effect, so the task is held unless the error is marked.
func HandleLong[In, Out any](w *Worker, subject string, handler func(ctx context.Context, task *LongTask[In]) (Out, error), options ...Option) {
	s := newSettings[In](w, 0, options)
	s.refuse(s.group != 0 || s.batchSize != 0, "a long handler takes one task at a time, so it has no GroupCommit or BatchSize")
	s.refuse(handler == nil, "it is nil")
	w.add(subject, s, 1, &task.Handler{Long: func(ctx context.Context, run *task.Run) error {
		task, err := newTask[In](run, s)
		if err != nil {
			return err
		}
		out, err := handler(canon.WithEncoding(ctx, s.codec), &LongTask[In]{task})
		if err == nil {
			err = run.CheckReached(ctx)
		}
		if err != nil {
			return err
		}
		return setResult(run, s, out)
	}})
}

func newSettings[In any](w *Worker, timeout time.Duration, options []Option) *settings {
	s := &settings{codec: canon.Codec{}, json: true, timeout: timeout}
	for _, option := range options {
		option(s)
	}
	s.refuse(s.codec == nil, "its codec is nil")
	if err := canon.AlwaysLost(reflect.TypeFor[In]()); err != nil && s.json {
		s.invalid = fmt.Errorf("its payload: %w", err)
	}
	s.fingerprint = fingerprinter[In](w, s)
	return s
}

func (s *settings) refuse(wrong bool, why string) {
	if wrong {
		s.invalid = errors.New(why)
	}
}

func setResult[Out any](run *task.Run, s *settings, out Out) error {
	if _, none := any(out).(struct{}); none {
		return nil
	}
	encoded, err := s.codec.Marshal(out)
	if err != nil {
		return semel.Permanent(fmt.Errorf("encode the result: %w", err))
	}
	return run.SetResult(encoded)
}
