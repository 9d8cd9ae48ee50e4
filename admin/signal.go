package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/tasks"
)

// SignalRequest is a signal, or a message for a mailbox, that an operator sends to a key.
type SignalRequest struct {
	Scope, Key, Name string
	// EmptyScope is as for a [CancelRequest].
	EmptyScope bool
	// ID is required for a message. For a signal it is optional; see [tasks.Client.SignalWithID].
	ID string
	// Payload is JSON.
	Payload []byte
	// Actor is who sends it, and is required. Note is why. Both go to the audit.
	Actor, Note string
}

// CancelRequest is a cancel that an operator sends to a key.
type CancelRequest struct {
	Scope, Key string
	// EmptyScope says that an empty Scope is meant. Without it, one is refused as forgotten if
	// only other scopes have the key.
	EmptyScope bool
	// Reason is stored with the task, and in the audit. Default: "cancelled by" and the actor.
	Reason string
	// Preview, if set, refuses the cancel if a call with no Undo has begun since.
	Preview *CancelPreview
	// Actor is who cancels, and is required.
	Actor string
}

// The audit's words for them. They are no actions for [Admin.Do], since they
// are sent to a key, which may have no record yet.
const (
	auditSignal = "signal"
	auditSend   = "send"
	auditCancel = "cancel"
)

// sendFactor gives a signal or a cancel that much more time than a read. A cancel
// may have to outwait a short handler, whose default timeout is a minute.
const sendFactor = 2

// Signal is [tasks.Client.Signal] with an entry in the audit, whatever the receipt.
func (a *Admin) Signal(ctx context.Context, r SignalRequest) (tasks.Receipt, error) {
	return a.give(ctx, auditSignal, "signal", r, a.tasks.SignalWithID)
}

// Send is [tasks.Client.Send] with an entry in the audit, whatever the receipt.
func (a *Admin) Send(ctx context.Context, r SignalRequest) (tasks.Receipt, error) {
	return a.give(ctx, auditSend, "message for mailbox", r, a.tasks.Send)
}

type giver func(ctx context.Context, tx pgx.Tx, key, name, id string, payload any) (tasks.Receipt, error)

func (a *Admin) give(ctx context.Context, action, noun string, r SignalRequest, give giver) (tasks.Receipt, error) {
	if err := checkText("note", r.Note); err != nil {
		return tasks.Receipt{}, err
	}
	r.Key = a.keyMeant(ctx, r.Key)
	entry := sending{action: action, scope: r.Scope, emptyScope: r.EmptyScope, key: r.Key, actor: r.Actor, note: r.Note}
	entry.what = fmt.Sprintf("%s %s of %s", noun, r.Name, text.Count(len(r.Payload), "byte"))
	return a.send(ctx, entry, func(ctx context.Context, tx pgx.Tx) (tasks.Receipt, error) {
		return give(ctx, tx, r.Key, r.Name, r.ID, r.Payload)
	})
}

// Cancel is [tasks.Client.Cancel] with an entry in the audit, whatever the receipt.
func (a *Admin) Cancel(ctx context.Context, r CancelRequest) (tasks.Receipt, error) {
	if err := checkText("reason", r.Reason); err != nil {
		return tasks.Receipt{}, err
	}
	r.Key = a.keyMeant(ctx, r.Key)
	if err := a.checkPreview(ctx, r); err != nil {
		return tasks.Receipt{}, err
	}
	entry := sending{action: auditCancel, scope: r.Scope, emptyScope: r.EmptyScope, key: r.Key, actor: r.Actor, what: "the cancel", note: r.Reason}
	return a.send(ctx, entry, func(ctx context.Context, tx pgx.Tx) (tasks.Receipt, error) {
		return a.tasks.Cancel(ctx, tx, r.Key, cmp.Or(r.Reason, "cancelled by "+r.Actor))
	})
}

// State is [tasks.Client.State], in the given scope.
func (a *Admin) State(ctx context.Context, scope, key string) (tasks.State, error) {
	key = a.keyMeant(ctx, key)
	if err := checkAddress(scope, key); err != nil {
		return tasks.State{}, err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	state, err := a.tasks.State(semel.WithScope(ctx, scope), key)
	return state, a.failed(ctx, "read the state of "+key, err)
}

func checkAddress(scope, key string) error {
	if err := (semel.Identity{Scope: scope, Key: key}).Validate(); err != nil {
		return invalid("%s", strings.TrimPrefix(err.Error(), "semel: "))
	}
	return nil
}

// sending is a signal or a cancel as the audit tells of it.
type sending struct {
	action, scope, key string
	actor, what, note  string
	emptyScope         bool
}

type delivery func(context.Context, pgx.Tx) (tasks.Receipt, error)

// send commits a signal or a cancel together with its entry in the audit.
func (a *Admin) send(ctx context.Context, s sending, deliver delivery) (tasks.Receipt, error) {
	if strings.TrimSpace(s.actor) == "" {
		return tasks.Receipt{}, invalid("%s needs an actor, for the audit", s.action)
	}
	if err := cmp.Or(checkAddress(s.scope, s.key), checkText("actor", s.actor)); err != nil {
		return tasks.Receipt{}, err
	}
	if s.scope == "" && !s.emptyScope {
		if err := a.CheckEmptyScope(ctx, s.key); err != nil {
			return tasks.Receipt{}, err
		}
	}
	ctx, cancel := a.bounded(ctx, sendFactor)
	defer cancel()
	ctx = journal.WithSender(semel.WithScope(ctx, s.scope), s.actor)
	receipt, err := a.sendOnce(ctx, s, deliver)
	for pg.Collision(err) {
		receipt, err = a.sendOnce(ctx, s, deliver)
	}
	switch {
	case errors.Is(err, tasks.ErrBadSignal), errors.Is(err, tasks.ErrMailboxFull):
		return tasks.Receipt{}, refusedSignal{err}
	case err != nil:
		return tasks.Receipt{}, a.failed(ctx, s.action+" "+s.key, err)
	}
	return receipt, nil
}

func (a *Admin) sendOnce(ctx context.Context, s sending, deliver delivery) (tasks.Receipt, error) {
	tx, err := a.db.BeginAction(ctx)
	if err != nil {
		return tasks.Receipt{}, err
	}
	defer tx.End(ctx)
	receipt, err := deliver(ctx, tx.Pgx())
	if err != nil {
		return receipt, err
	}
	b := a.db.NewBatch()
	schema.Audit(b, text.Safe(s.actor), s.action, []schema.AuditRecord{s.entry(receipt)})
	return receipt, tx.Commit(ctx, b)
}

// refusedSignal is [ErrInvalid] in the words of package tasks.
type refusedSignal struct{ error }

func (e refusedSignal) Unwrap() []error { return []error{ErrInvalid, e.error} }

// entry leaves the payload out, since the audit is never purged.
func (s sending) entry(receipt tasks.Receipt) schema.AuditRecord {
	detail := fmt.Sprintf("%s got the receipt %s", s.what, receipt.Status)
	if s.note != "" {
		detail += "; note: " + s.note
	}
	target := schema.TaskID("", semel.Identity{Scope: s.scope, Key: s.key})
	return schema.AuditRecord{Target: target, Scope: s.scope, Key: s.key, Detail: text.Safe(detail)}
}
