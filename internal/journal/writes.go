package journal

import (
	"context"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// write is a memo, an intent or a change on its way to Postgres. Those of all a
// consumer's runs that wait at the same moment share a transaction.
type write struct {
	memo   *NewMemo
	intent *Intent
	change *Change

	// unwaited is set if its run has gone on.
	unwaited *unwaited
	// after, if set, must commit with or before it.
	after *unwaited
	// sent is false if its round has left it out, because of after.
	sent bool
}

// mostLocks keeps a transaction's advisory locks within Postgres's default share for one, which is 64.
const mostLocks = 48

func (w *write) gathered() pg.GatheredWrite[*write] {
	g := pg.GatheredWrite[*write]{Item: w}
	switch {
	case w.memo != nil:
		g.Row, g.Bytes = w.memo.ID, len(w.memo.Value)
	case w.change != nil:
		g.Row, g.Bytes = w.change.ID, len(w.change.Output)
	case w.intent.Likeness.IsZero():
		g.Row, g.Bytes = w.intent.Record.ID, len(w.intent.Record.Input)
	default: // Look-alikes in one statement would not see each other.
		g.Row, g.Bytes = w.intent.Likeness, max(len(w.intent.Record.Input), pg.MaxSharedCommit/mostLocks)
	}
	return g
}

func (l *Ledger) join(ctx context.Context, w *write) (wait func() (shared bool, err error)) {
	return l.writes.Join(w.gathered(), func(round []*write) error { return l.commit(ctx, round) })
}

// put commits w, with whatever else is waiting. If Postgres refuses the shared
// transaction, each write is sent again alone, and meets only its own failure.
func (l *Ledger) put(ctx context.Context, w *write) error {
	shared, err := l.join(ctx, w)()
	refusedInCompany := shared && pg.NotCommitted(err)
	if w.sent && !refusedInCompany {
		return err
	}
	if err := w.after.wait(); err != nil {
		return err
	}
	if !w.sent {
		return l.put(ctx, w)
	}
	return l.commit(ctx, []*write{w})
}

// commit sends those writes of a round that would not overtake what they come after.
func (l *Ledger) commit(ctx context.Context, round []*write) error {
	ctx, cancel := l.Borrow(ctx)
	defer cancel()
	var ready []*write
	inRound := map[*unwaited]bool{}
	for _, w := range round {
		if w.sent = w.after.stands() || inRound[w.after]; w.sent {
			ready, inRound[w.unwaited] = append(ready, w), true
		}
	}
	if len(ready) == 0 {
		return nil
	}
	if err := l.DB.DoShared(ctx, len(ready), func(b *pg.Batch) { l.queueWrites(b, ready) }); err != nil {
		return err
	}
	for _, w := range ready {
		if w.unwaited != nil {
			w.unwaited.stored.Store(true)
		}
	}
	return nil
}

// queueWrites keeps to the order of locks. Intents come last, since they look for open calls.
func (l *Ledger) queueWrites(b *pg.Batch, writes []*write) {
	var memos, unwaitedMemos []*NewMemo
	var changes, unwaitedChanges []*Change
	var intents []*Intent
	var leases []schema.Lease
	for _, w := range writes {
		if w.memo != nil {
			leases = append(leases, w.memo.lease)
		}
		switch {
		case w.intent != nil:
			intents, leases = append(intents, w.intent), append(leases, w.intent.Lease)
		case w.memo != nil && w.unwaited != nil:
			unwaitedMemos = append(unwaitedMemos, w.memo)
		case w.memo != nil:
			memos = append(memos, w.memo)
		case w.unwaited != nil:
			unwaitedChanges = append(unwaitedChanges, w.change)
		default:
			changes = append(changes, w.change)
		}
	}
	lockLikenesses(b, intents)
	fenceOnce(b, l.LeaseLength, leases)
	queueChanges(b, changes)
	requireSuccesses(b, unwaitedChanges)
	queueMemos(b, l.Consumer, memos)
	requireMemos(b, l.Consumer, unwaitedMemos)
	queueIntents(b, intents)
}

func (l *Ledger) putChange(ctx context.Context, c Change) (changed bool, err error) {
	err = l.put(ctx, &write{change: &c})
	return c.Changed, err
}

func (r *Run) putMemo(ctx context.Context, m *NewMemo) error {
	return r.put(ctx, &write{memo: m, after: r.lastUnwaited()})
}

// putIntent first takes a guarded call for the only one of its likeness, as nearly all are.
// Only if it is not does the Guard need a transaction, in which to call the user's code.
func (r *Run) putIntent(ctx context.Context, in *Intent) error {
	after := r.lastUnwaited()
	if in.Guard == nil {
		return r.put(ctx, &write{intent: in, after: after})
	}
	if len(in.FormerLikenesses) == 0 {
		in.Resembles, in.onlyOfItsKind = pg.ID{}, true
		if err := r.put(ctx, &write{intent: in, after: after}); err != nil || in.State != "" {
			return err
		}
		in.onlyOfItsKind = false
	}
	if err := after.wait(); err != nil {
		return err
	}
	ctx, cancel := r.Host.Borrow(ctx)
	defer cancel()
	return intendGuarded(ctx, r.DB, r.LeaseLength, in)
}
