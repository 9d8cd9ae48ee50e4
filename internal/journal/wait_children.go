package journal

import (
	"context"
	"fmt"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
)

// childRound keeps a task's children apart from those of an earlier task under its key,
// which other consumers may remember for longer.
type childRound struct {
	mu    sync.Mutex
	known bool
	n     int
}

func (c *childRound) adopt(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known, c.n = true, n
}

// Recipient is the identity of the message that a step sends. No name has a line
// break, so it is never that of a message which the task emits as it commits. A child's
// is known once Send has been called for any child.
func (r *Waits) Recipient(kind WaitKind, name string) semel.Identity {
	r.children.mu.Lock()
	defer r.children.mu.Unlock()
	if kind == WaitStart && r.children.n > 0 {
		name = fmt.Sprintf("%s\n%d", name, r.children.n)
	}
	return r.holder.Identity.Child(r.holder.Consumer, string(kind)+"\n"+name)
}

// address returns the recipient of a step that sends, and gives a child its round.
func (r *Waits) address(ctx context.Context, w *Wait) (to semel.Identity, err error) {
	if w.Kind == WaitStart {
		w.round, err = r.roundOfChildren(ctx)
	}
	return r.Recipient(w.Kind, w.Name), err
}

func (r *Waits) roundOfChildren(ctx context.Context) (n int, err error) {
	r.children.mu.Lock()
	defer r.children.mu.Unlock()
	if !r.children.known {
		err = r.ask(ctx, func(ctx context.Context, db *pg.DB) (err error) {
			r.children.n, err = readChildRound(ctx, db, r.holder)
			return err
		})
		r.children.known = err == nil
	}
	return r.children.n, err
}
