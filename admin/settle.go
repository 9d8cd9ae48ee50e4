package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/text"
)

// signed is the text that an action leaves as a record's error.
func (r *Request) signed(what string) string {
	if what += " by " + r.Actor; r.Note != "" {
		what += ": " + r.Note
	}
	return text.Safe(what)
}

func (a *Admin) onTasks(r Request) *bulk[*store.TaskRecord] {
	w := &bulk[*store.TaskRecord]{Admin: a, Request: r, view: store.Tasks}
	w.refuse = func(action Action, t *store.TaskRecord) string {
		if action == Redrive && t.State == string(store.Held) && !r.Filter.named() && r.Filter.Reason == "" {
			return "it is held, and running it again may repeat something; select it by ref, key or reason"
		}
		return taskRefusal(action, t)
	}
	w.describe = func(t *store.TaskRecord) (string, string) {
		what := t.Subject
		if r.Action == Abandon && t.Standing != "" {
			what += " [calls that have no Undo and will stand: " + text.Clip(t.Standing, 300) + "]"
		}
		return what, fmt.Sprintf("%s; %s, from %s at %d",
			text.Count(t.Attempts, "attempt"), text.Count(t.Size, "byte"), t.Message.Stream, t.Message.Sequence)
	}
	// A batch that is rolled back and halved keeps its tasks' places.
	places := map[store.ID]time.Duration{}
	w.prepare = func(ctx context.Context, tx *store.Tx, tasks []*store.TaskRecord) error {
		switch r.Action {
		case Discard:
			aside := commonOf(tasks, func(t *store.TaskRecord) bool { return t.Aside })
			return a.store.GiveUpUnclaimed(ctx, tx, aside, r.signed("its task was discarded"))
		case Abandon:
			claimed := commonOf(tasks, func(t *store.TaskRecord) bool { return !t.Aside })
			return a.store.CancelChildrenOf(ctx, tx, claimed, "its parent was abandoned")
		default:
			return nil
		}
	}
	w.write = func(b *store.Batch, ids []store.ID, _ []*store.TaskRecord) {
		switch r.Action {
		case Discard:
			b.Discard(ids, r.signed("its task was discarded"))
		case Abandon:
			b.Abandon(ids, r.signed("abandoned"))
		default:
			due := make([]time.Time, len(ids))
			for i, id := range ids {
				if _, placed := places[id]; !placed {
					places[id] = r.Spread / time.Duration(w.eligible) * time.Duration(len(places))
				}
				due[i] = w.result.At.Add(places[id])
			}
			b.Redrive(ids, due)
		}
	}
	return w
}

func (a *Admin) onEffects(r Request) *bulk[*store.EffectRecord] {
	var s store.Settlement
	switch r.Action {
	case ResolveDone:
		if s = (store.Settlement{To: store.EffectDone, Output: r.Output}); len(r.Output) == 0 {
			s.Output = []byte("null")
		}
	case ResolveAbsent:
		s = store.Settlement{To: store.EffectFailed, Error: r.signed("resolved as absent")}
	case Approve:
		s = store.Settlement{To: store.EffectFailed, Error: r.signed("approved"), Approve: true}
	default:
		s = store.Settlement{To: store.EffectRejected, Error: r.signed("rejected as a look-alike")}
	}
	return &bulk[*store.EffectRecord]{
		Admin: a, Request: r, view: store.Effects,
		refuse: func(action Action, e *store.EffectRecord) string {
			if action == ResolveDone && e.Unreadable && len(r.Filter.Refs) == 0 {
				return "it is done, with an output that does not decode; select it by ref to replace that"
			}
			return effectRefusal(action, e)
		},
		describe: func(e *store.EffectRecord) (string, string) {
			what := e.Name + " " + e.Label
			if !e.Undoes.IsZero() {
				what = "the undo of " + what
			}
			return what, text.Count(e.Attempt, "call")
		},
		write: func(b *store.Batch, ids []store.ID, _ []*store.EffectRecord) { b.SettleEffects(ids, s) },
	}
}

func (a *Admin) onOutbox(r Request) *bulk[*store.MessageRecord] {
	if r.Filter.State == "" && len(r.Filter.Refs) == 0 {
		r.Filter.State = stateStuck
	}
	return &bulk[*store.MessageRecord]{
		Admin: a, Request: r, view: store.UnsentMessages, refuse: messageRefusal,
		prepare: func(ctx context.Context, tx *store.Tx, messages []*store.MessageRecord) error {
			dropped := commonOf(messages, func(*store.MessageRecord) bool { return r.Action == Drop })
			return a.store.GiveUpUnclaimed(ctx, tx, dropped, r.signed("its message was dropped"))
		},
		describe: func(m *store.MessageRecord) (string, string) {
			detail := fmt.Sprintf("%s; sent by %q", text.Count(m.Failures, "failure"), m.Parent)
			if m.InDoubt {
				detail += "; a copy may be in the stream"
			}
			return m.Subject, detail
		},
		write: func(b *store.Batch, ids []store.ID, messages []*store.MessageRecord) {
			if r.Action == Drop {
				b.DropOutgoing(messages)
			} else {
				b.RetryOutgoing(ids)
			}
		},
	}
}
