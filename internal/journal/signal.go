package journal

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Send puts a message in the outbox now, unless an earlier run has. encoding is
// the error of encoding its payload. w needs only its kind, its name and NeedsResult.
func (r *Waits) Send(ctx context.Context, w *Wait, draft message.Draft, encoding error) error {
	w.Inside = enclosing(ctx)
	begun, _, err := r.step(ctx, w)
	if err != nil {
		return err
	}
	to, err := r.address(ctx, w)
	if err != nil {
		return err
	}
	if begun {
		encoding = nil // It has been sent, and refusing it now would only strand its task.
	}
	row, err := r.host.Compose(to, draft)
	if err := errors.Join(encoding, err, r.once(w, draft)); err != nil {
		return r.host.Fail(schema.ReasonBadMessage, fmt.Errorf("message %q: %w", w.Name, err))
	}
	if begun {
		return nil
	}
	if err := r.guard(ctx, w); err != nil {
		return err
	}
	if w.Kind == WaitStart {
		w.Answers = []pg.ID{ChildID(to)}
		row.Message.Header[message.HeaderAwaited] = []string{"true"}
		row.NeedsListener = true
	}
	r.probe(ctx, probe.BeforeSend, w)
	err = r.ask(ctx, func(ctx context.Context, db *pg.DB) error {
		done := r.host.Reserve(row)
		err := sendOnce(ctx, db, r.holder, w, row)
		if done(err); sentBefore(err) {
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	r.note(w, "sent")
	r.effects.noteStanding(ctx, w.ID, true)
	r.probe(ctx, probe.AfterSend, w)
	r.effects.rerunIfDrilled(ctx)
	return nil
}

// guard keeps the run from finishing if it refuses a message, since the handler may drop the error.
func (r *Waits) guard(ctx context.Context, w *Wait) error {
	err := r.effects.guard(ctx, string(w.Kind)+" "+w.Name)
	if errors.Is(err, ErrPassedBy) {
		r.effects.setBlock(block{step: w.ID, scope: r.holder.Identity.Scope, key: r.holder.Identity.Key, err: err})
	}
	return cmp.Or(err, r.Refusal(ctx))
}

// once refuses a name that this run has used for another message, which would
// otherwise be dropped in silence.
func (r *Waits) once(w *Wait, draft message.Draft) error {
	sum := sha256.Sum256(draft.Payload)
	r.mu.Lock()
	defer r.mu.Unlock()
	first, used := r.sent[w.ID]
	if used && (first.Subject != draft.Subject || !bytes.Equal(first.Payload, sum[:])) {
		return errors.New("the name is used twice; each message of a task needs its own")
	}
	r.sent[w.ID] = message.Draft{Subject: draft.Subject, Payload: sum[:]}
	return nil
}
