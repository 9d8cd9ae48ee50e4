package journal

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// heard is what the waits of one run have given to its handler. An ended wait gives the
// same answer whenever it is asked, so a loop that came back to it would act on one answer
// many times.
type heard struct {
	mu    sync.Mutex
	waits map[pg.ID]bool
	// signals has the kind of the last wait that gave each.
	signals   map[string]WaitKind
	mailboxes map[string]mailbox
}

// mailbox is how far a run has come in one.
type mailbox struct {
	// ended counts its waits that have taken a message or timed out.
	ended int
	// reader is the branch that is in the next wait, or parked on it if busy is not set.
	reader *branch
	busy   bool
}

// succeed records that a wait gives its answer, which is the named signal unless that is
// empty. It returns an error if the run has had that answer.
func (h *heard) succeed(w *Wait, signal string) error {
	if w.Kind == WaitNext {
		return nil // Each has a name and a message of its own.
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	earlier, had := h.signals[signal]
	signalAfterFirst := earlier == WaitFirst && w.Kind == WaitSignal
	switch {
	case had && !signalAfterFirst:
		return fmt.Errorf("this run has already had the signal %q, which is given once; "+
			"use await.Next for a series of messages, or give each signal a name of its own", signal)
	case h.waits[w.ID]:
		return errors.New("the name is used twice; give each wait of a task its own, such as one with the round's number")
	case h.waits == nil:
		h.waits, h.signals = map[pg.ID]bool{}, map[string]WaitKind{}
	}
	h.waits[w.ID] = true
	if signal != "" {
		h.signals[signal] = w.Kind
	}
	return nil
}

// enter returns the number of a mailbox's next wait. It fails if there is another reader,
// since the two could get each other's messages on the next run.
func (h *heard) enter(name string, reader *branch) (n int, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	m := h.mailboxes[name]
	if m.busy || m.reader != nil && m.reader != reader {
		return 0, false
	}
	if h.mailboxes == nil {
		h.mailboxes = map[string]mailbox{}
	}
	h.mailboxes[name] = mailbox{ended: m.ended, reader: reader, busy: true}
	return m.ended + 1, true
}

func (h *heard) leave(name string, ended bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	m := h.mailboxes[name]
	m.busy = false
	if ended {
		m = mailbox{ended: m.ended + 1}
	}
	h.mailboxes[name] = m
}

// refuse makes the task dead, and keeps a handler that swallows the error from acting on it.
func (r *Waits) refuse(ctx context.Context, err error) error {
	err = r.host.Fail(schema.ReasonPermanent, err)
	r.stop(ctx, err)
	return err
}

// maxMailboxName leaves room in the name of a wait for its number.
const maxMailboxName = 240

// CheckMailbox says why a mailbox cannot have this name.
func CheckMailbox(name string) error {
	if len(name) > maxMailboxName {
		return fmt.Errorf("semel: the name of a mailbox is %d bytes, and the limit is %d", len(name), maxMailboxName)
	}
	return text.CheckName("the name of a mailbox", name)
}

// Next returns the next message of a mailbox. The runners are the mailbox, as a signal
// of its name, and perhaps a timer. The error wraps ErrWaiting until either has come.
func (r *Waits) Next(ctx context.Context, name string, runners []Runner) (payload []byte, err error) {
	if err := CheckMailbox(name); err != nil {
		return nil, r.refuse(ctx, err)
	}
	n, ok := r.heard.enter(name, r.branch(ctx))
	if !ok {
		return nil, r.refuse(ctx, r.errorf(&Wait{Kind: WaitNext, Name: name}, "two branches read the mailbox at once; give each its own"))
	}
	_, payload, err = r.Race(ctx, WaitNext, fmt.Sprintf("%s #%d", name, n), runners)
	r.heard.leave(name, err == nil || errors.Is(err, ErrTimeout))
	return payload, err
}
