package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// signed is the text that an action leaves as a record's error.
func (r *Request) signed(what string) string {
	if what += " by " + r.Actor; r.Note != "" {
		what += ": " + r.Note
	}
	return text.Safe(what)
}

const outlived = "its parent has been told that it is dead, and may have done without it"

func (a *Admin) onTasks(r Request) *bulk[*Task] {
	w := &bulk[*Task]{Admin: a, Request: r, view: tasksView}
	w.refuse = func(action Action, t *Task) string {
		why := taskRefusal(action, t)
		if why == skipUnknownCall && (r.Filter.Reason != "" || r.Preview != nil) {
			why = "" // A deploy may have given the effect a Lookup, a Cleanup or a KeyWindow.
		}
		switch {
		case why != "":
			return why
		case action == Redrive && t.State == string(schema.Held) && !r.Filter.named() && r.Filter.Reason == "":
			return "it is held, and running it again may repeat something; select it by ref, key or reason"
		case action == Redrive && t.outlived && !r.Filter.named():
			return outlived + "; to run it all the same, select it by ref or key"
		case r.From == "":
			return ""
		}
		return rewindRefusal(t)
	}
	if r.Action == Redrive {
		w.study = func(b *pg.Batch, tasks []*Task) {
			findOutlived(b, tasks)
			if r.From != "" {
				planRewinds(b, tasks, r.From)
			}
		}
	}
	w.describe = func(t *Task) (string, string) {
		what := t.Subject
		if r.Action == Abandon && t.standing != "" {
			what += " [calls that have no Undo and will stand: " + text.Clip(t.standing, 300) + "]"
		}
		if t.outlived {
			what += " [" + outlived + "]"
		}
		detail := fmt.Sprintf("%s; %s, from %s at %d",
			text.Count(t.Attempts, "attempt"), text.Count(t.size, "byte"), t.stream, t.sequence)
		if t.rewind != nil {
			detail += t.rewind.forAudit()
		}
		return what, detail
	}
	// A batch that is rolled back and halved keeps its tasks' places.
	places := map[pg.ID]time.Duration{}
	w.prepare = func(ctx context.Context, tx *pg.Tx, tasks []*Task) error {
		switch r.Action {
		case Discard:
			aside := summariesOf(tasks, func(t *Task) bool { return t.aside })
			return giveUpUnclaimed(ctx, a.db, tx, aside, r.signed("its task was discarded"))
		case Abandon:
			claimed := summariesOf(tasks, func(t *Task) bool { return !t.aside })
			return cancelChildrenOf(ctx, a.db, tx, claimed, "its parent was abandoned")
		default:
			return nil
		}
	}
	w.write = func(b *pg.Batch, ids []pg.ID, tasks []*Task) {
		switch r.Action {
		case Discard:
			queueDiscard(b, ids, r.signed("its task was discarded"))
		case Abandon:
			queueAbandon(b, ids, r.signed("abandoned"))
		default:
			due := make([]time.Time, len(ids))
			for i, id := range ids {
				if _, placed := places[id]; !placed {
					places[id] = r.Spread / time.Duration(w.eligible) * time.Duration(len(places))
				}
				due[i] = w.result.At.Add(places[id])
				if r.From != "" {
					queueRewind(b, tasks[i])
				}
			}
			queueRedrive(b, ids, due)
		}
	}
	return w
}

func (a *Admin) onOutbox(r Request) *bulk[*Message] {
	if r.Filter.State == "" && len(r.Filter.Refs) == 0 {
		r.Filter.State = stateStuck
	}
	return &bulk[*Message]{
		Admin: a, Request: r, view: unsentView, refuse: messageRefusal,
		prepare: func(ctx context.Context, tx *pg.Tx, messages []*Message) error {
			dropped := summariesOf(messages, func(*Message) bool { return r.Action == Drop })
			return giveUpUnclaimed(ctx, a.db, tx, dropped, r.signed("its message was dropped"))
		},
		describe: func(m *Message) (string, string) {
			detail := fmt.Sprintf("%s; sent by %q", text.Count(m.Failures, "failure"), m.Parent)
			if m.inDoubt {
				detail += "; a copy may be in the stream"
			}
			return m.Subject, detail
		},
		write: func(b *pg.Batch, ids []pg.ID, messages []*Message) {
			if r.Action == Drop {
				dropOutgoing(b, messages)
			} else {
				retryOutgoing(b, ids)
			}
		},
	}
}
