package admin

import (
	"cmp"

	"github.com/semel/semel/internal/canon"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

func (a *Admin) onEffects(r Request) *bulk[*Effect] {
	w := &bulk[*Effect]{Admin: a, Request: r, view: effectsView}
	w.refuse = func(action Action, e *Effect) string {
		if action == ResolveDone && e.unreadable && len(r.Filter.Refs) == 0 {
			return "it is done, with an output that does not decode; select it by ref to replace that"
		}
		return effectRefusal(action, e)
	}
	w.describe = func(e *Effect) (string, string) {
		what := e.Name + " " + e.Label
		if e.Undoes != "" {
			what = "the undo of " + what
		}
		return what, text.Count(e.Attempt, "call")
	}
	w.write = func(b *pg.Batch, ids []pg.ID, _ []*Effect) { settleEffects(b, ids, r.settlement()) }
	switch r.Action {
	case ResolveDone:
		w.foretell = func(t *Target, e *Effect) { t.Expects = e.expects() }
		w.vet = func(e *Effect) string { return e.misfit(r.Output) }
	case Acknowledge:
		w.write = acknowledge
	case ResolveAbsent:
		w.foretell = func(t *Target, e *Effect) { t.EffectiveAt = e.settlesAt }
		w.write = func(b *pg.Batch, _ []pg.ID, effects []*Effect) { resolveAbsent(b, effects, r.settlement()) }
	}
	return w
}

func (r *Request) settlement() settlement {
	switch r.Action {
	case ResolveDone:
		return settlement{To: journal.EffectDone, Output: []byte(cmp.Or(string(r.Output), "null"))}
	case ResolveAbsent:
		return settlement{To: journal.EffectFailed, Error: r.signed("resolved as absent")}
	case Approve:
		return settlement{To: journal.EffectFailed, Error: r.signed("approved"), Approve: true}
	}
	return settlement{To: journal.EffectRejected, Error: r.signed("rejected as a look-alike")}
}

// resolveAbsent leaves a call that may yet land unknown, with a mark. Its caller, who
// knows the Settle for certain, takes it for absent when that is over.
func resolveAbsent(b *pg.Batch, effects []*Effect, s settlement) {
	var now, later []pg.ID
	for _, e := range effects {
		if !e.settlesAt.IsZero() || e.undeclared && e.State == string(journal.EffectUnknown) {
			later = append(later, e.id)
		} else {
			now = append(now, e.id)
		}
	}
	settleEffects(b, now, s)
	settleEffects(b, later, settlement{To: journal.EffectUnknown, Error: schema.SaidAbsent + s.Error})
}

// expects describes the output that its handler needs. It is empty if that needs none.
func (e *Effect) expects() string {
	if e.undeclared && e.Undoes == "" {
		return "what the call would have returned, or null if that is nothing"
	}
	return canon.DescribeOutput(e.shape)
}

// misfit says why the handler could not go on with an output.
func (e *Effect) misfit(output []byte) string {
	expects := e.expects()
	if err := canon.FitsOutput(e.shape, output); err != nil {
		return err.Error() + "; give " + cmp.Or(expects, "none")
	}
	if expects != "" && len(output) == 0 {
		return "it needs an output; give " + expects
	}
	return ""
}
