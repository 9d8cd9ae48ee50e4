package wait

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/store"
)

// Recipient is the identity of the message that a step sends. No name has a line
// break, so it is never that of a message which the task emits as it commits.
func (r *Run) Recipient(kind store.WaitKind, name string) semel.Identity {
	return r.holder.Identity.Child(r.holder.Consumer, string(kind)+"\n"+name)
}

// Send puts a message in the outbox now, unless an earlier run has. encoding is
// the error of encoding its payload.
func (r *Run) Send(ctx context.Context, kind store.WaitKind, name string, draft message.Draft, encoding error) error {
	w, to := &store.Wait{Kind: kind, Name: name}, r.Recipient(kind, name)
	begun, _, err := r.step(ctx, w)
	if err != nil {
		return err
	}
	row, err := r.host.Compose(to, draft)
	if err := errors.Join(encoding, err, r.once(w, draft)); err != nil {
		return r.host.Fail(store.ReasonBadMessage, fmt.Errorf("message %q: %w", name, err))
	}
	if begun {
		return nil
	}
	if kind == store.WaitStart {
		w.Answers = []store.ID{store.ChildID(to)}
		row.Message.Header[message.HeaderAwaited] = []string{"true"}
		row.NeedsListener = true
	}
	r.probe(ctx, probe.BeforeSend, w)
	err = r.ask(ctx, func(ctx context.Context, s *store.Store) error {
		done := r.host.Reserve(row)
		sent, err := s.SendOnce(ctx, r.holder, w, row)
		done(sent)
		return err
	})
	if err != nil {
		return err
	}
	r.note(w, "sent")
	r.probe(ctx, probe.AfterSend, w)
	return nil
}

// once refuses a name that this run has used for another message, which would
// otherwise be dropped in silence.
func (r *Run) once(w *store.Wait, draft message.Draft) error {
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
