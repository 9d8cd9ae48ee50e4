package journal

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// heard is what the waits of one run have given to its handler. An ended wait gives the
// same answer whenever it is asked, so a loop that came back to it would act on one answer
// many times.
type heard struct {
	mu sync.Mutex
	// waits has where each gave its answer, and signals where each was last given.
	waits   map[pg.ID]hearing
	signals map[string]hearing
	// inside has the waits of earlier runs, by the memos that they were in.
	inside    map[pg.ID][]row[waitRow]
	mailboxes map[string]mailbox
	// ended counts the waits for messages that have taken one or timed out.
	ended map[mailboxIn]int
}

type hearing struct {
	kind  WaitKind
	frame *frame
}

// stands is false inside a memo that has failed, whose next try takes the same steps.
func (h hearing) stands() bool { return h.kind != "" && !h.frame.hasFailed() }

// mailbox is who reads one.
type mailbox struct {
	// reader is the branch that is in the next wait, or parked on it if busy is not set.
	reader *branch
	busy   bool
}

// mailboxIn has the frame, since a memo that is replayed does not read the messages that it has taken.
type mailboxIn struct {
	name   string
	within pg.ID
}

func (h *heard) adopt(waits map[pg.ID]row[waitRow]) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.waits, h.signals, h.inside = map[pg.ID]hearing{}, map[string]hearing{}, map[pg.ID][]row[waitRow]{}
	for _, wait := range waits {
		for _, memo := range wait.Fields.Inside {
			h.inside[memo] = append(h.inside[memo], wait)
		}
	}
}

// replayed counts as given the answers that a memo had when its function ran.
func (h *heard) replayed(memo pg.ID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, row := range h.inside[memo] {
		wait := row.Fields
		signal, isSignal := strings.CutPrefix(wait.Winner, "signal ")
		switch {
		case wait.Kind == WaitNext, wait.Winner == "", wait.Winner == nobody, wait.Kind == WaitSignal && !isSignal:
			continue
		case isSignal && h.signals[signal].kind != WaitSignal:
			h.signals[signal] = hearing{kind: wait.Kind}
		}
		h.waits[row.ID] = hearing{kind: wait.Kind}
	}
}

// succeed records that a wait gives its answer, which is the named signal unless that is
// empty. It returns an error if the run has had that answer.
func (h *heard) succeed(ctx context.Context, w *Wait, signal string) error {
	if w.Kind == WaitNext {
		return nil // Each has a name and a message of its own.
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	earlier := h.signals[signal]
	signalAfterFirst := earlier.kind == WaitFirst && w.Kind == WaitSignal
	switch {
	case earlier.stands() && !signalAfterFirst:
		return fmt.Errorf("this run has already had the signal %q, which is given once; "+
			"use await.Next for a series of messages, or give each signal a name of its own", signal)
	case h.waits[w.ID].stands():
		return errors.New("the name is used twice; give each wait of a task its own, such as one with the round's number")
	}
	h.waits[w.ID] = hearing{w.Kind, frameOf(ctx)}
	if signal != "" {
		h.signals[signal] = h.waits[w.ID]
	}
	return nil
}

// enter returns the number of a mailbox's next wait. It fails if there is another reader,
// since the two could get each other's messages on the next run.
func (h *heard) enter(in mailboxIn, reader *branch) (n int, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	m := h.mailboxes[in.name]
	if m.busy || m.reader != nil && m.reader != reader {
		return 0, false
	}
	if h.mailboxes == nil {
		h.mailboxes, h.ended = map[string]mailbox{}, map[mailboxIn]int{}
	}
	h.mailboxes[in.name] = mailbox{reader: reader, busy: true}
	return h.ended[in] + 1, true
}

func (h *heard) leave(in mailboxIn, ended bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.mailboxes[in.name] = mailbox{reader: h.mailboxes[in.name].reader}
	if ended {
		delete(h.mailboxes, in.name)
		h.ended[in]++
	}
}

// waitName names its nth wait.
func (in mailboxIn) waitName(n int) string {
	if in.within.IsZero() {
		return fmt.Sprintf("%s #%d", in.name, n)
	}
	return fmt.Sprintf("%s @%.16s #%d", text.Clip(in.name, 200), digest.Hex("semel/mailbox-in/v1", in.name, in.within.String()), n)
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
	in := mailboxIn{name, frameOf(ctx).place()}
	n, ok := r.heard.enter(in, r.branch(ctx))
	if !ok {
		return nil, r.refuse(ctx, r.errorf(&Wait{Kind: WaitNext, Name: name}, "two branches read the mailbox at once; give each its own"))
	}
	_, payload, err = r.Race(ctx, WaitNext, in.waitName(n), runners)
	r.heard.leave(in, err == nil || errors.Is(err, ErrTimeout))
	return payload, err
}
