package task

import (
	"context"
	"fmt"
	"reflect"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// Writes is the statements that a pipelined handler has asked for. It is safe for concurrent use.
type Writes struct {
	run *Run

	mu         sync.Mutex
	closed     bool
	statements []pg.Statement
	// size is roughly the bytes of their arguments.
	size int
}

// Exec adds a statement, with a copy of its arguments.
func (w *Writes) Exec(sql string, args []any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		w.run.Engine.Logger.Error("semel: a statement was added after its handler returned, and is not run", "key", w.run.Identity.Key)
		return
	}
	own := make([]any, len(args))
	for i, arg := range args {
		if arg != nil {
			own[i] = w.copyOf(reflect.ValueOf(arg), 0).Interface()
		}
	}
	w.statements = append(w.statements, pg.Statement{SQL: sql, Args: own})
}

// copyOf keeps an argument from changing before it is encoded, as a buffer that is used again would.
// It stays out of a struct's fields, which may lead to anything that the program has.
func (w *Writes) copyOf(v reflect.Value, depth int) reflect.Value {
	const deepest = 32 // A value may contain itself.
	switch kind := v.Kind(); {
	case kind == reflect.String:
		w.size += v.Len()
	case depth == deepest || v.IsZero():
	case kind == reflect.Interface:
		return w.copyOf(v.Elem(), depth)
	case kind == reflect.Pointer:
		own := reflect.New(v.Type().Elem())
		own.Elem().Set(w.copyOf(v.Elem(), depth+1))
		return own.Convert(v.Type())
	case kind == reflect.Map:
		own := reflect.MakeMapWithSize(v.Type(), v.Len())
		for key, value := range v.Seq2() {
			own.SetMapIndex(key, w.copyOf(value, depth+1))
		}
		return own
	case kind == reflect.Slice:
		own, element := reflect.MakeSlice(v.Type(), v.Len(), v.Len()), v.Type().Elem()
		w.size += reflect.Copy(own, v) * int(element.Size())
		isNumber := element.Kind() <= reflect.Complex128
		for i := 0; !isNumber && i < v.Len(); i++ {
			own.Index(i).Set(w.copyOf(v.Index(i), depth+1))
		}
		return own
	}
	return v
}

// collect calls a pipelined handler, and returns what it has asked for.
func (h *Handler) collect(ctx context.Context, run *Run) ([]pg.Statement, int, error) {
	w := &Writes{run: run}
	err := h.pipelined(ctx, w, run)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	return w.statements, w.size, err
}

// Pipelined returns a short handler for code that only adds statements to a list. For a task
// that takes no pipeline, they are run one by one in its transaction, as any handler's are.
func Pipelined(code func(ctx context.Context, writes *Writes, run *Run) error) *Handler {
	h := &Handler{pipelined: code}
	h.Short = func(ctx context.Context, tx pgx.Tx, run *Run) error {
		statements, _, err := h.collect(ctx, run)
		if err != nil {
			return err
		}
		for i, s := range statements {
			if _, err := tx.Exec(ctx, s.SQL, s.Args...); err != nil {
				return fmt.Errorf("statement %d of the handler: %w", i+1, err)
			}
		}
		return nil
	}
	return h
}
