package consumer

import (
	"context"
	"time"

	"github.com/semel/semel/internal/task"
)

// HandlePipelined registers a short handler that only writes. It gets no transaction, but a list
// to add its statements to. If it returns nil, they commit with the key, the result and what it
// emitted. Each task has a transaction of its own, and up to 32 of those travel to Postgres in one
// round trip. The rules of [Handle] apply, and the error of a statement counts as the handler's.
//
// Hooks need a transaction that is open, so with [Config.OnBegin] or [Config.OnEnd] it is no faster
// than [Handle]. Nor is it for retries, handoffs and awaited children.
func HandlePipelined[In, Out any](w *Worker, subject string, handler func(ctx context.Context, writes *Writes, task *Task[In]) (Out, error), options ...Option) {
	s := newSettings[In](w, time.Minute, options)
	s.refuse(s.group != 0 || s.batchSize != 0, "each task of a pipelined handler has its own transaction, so it has no GroupCommit or BatchSize")
	s.refuse(handler == nil, "it is nil")
	w.add(subject, s, 1, task.Pipelined(func(ctx context.Context, writes *task.Writes, run *task.Run) error {
		task, err := newTask[In](run, s)
		if err != nil {
			return err
		}
		out, err := handler(ctx, &Writes{writes}, &task)
		if err != nil {
			return err
		}
		return setResult(run, s, out)
	}))
}

// Writes is the statements of one run of a handler given to [HandlePipelined]. It is safe for concurrent use.
type Writes struct{ list *task.Writes }

// Exec adds one statement, with arguments as pgx takes them. The statements run in order once the handler
// has returned, and their rows are discarded. So put any condition into the SQL, or into a constraint.
//
// Slices, maps and what pointers point to are copied, but not what the fields of a struct refer to.
// After the handler has returned, Exec adds nothing and logs an error.
func (w *Writes) Exec(sql string, args ...any) { w.list.Exec(sql, args) }
