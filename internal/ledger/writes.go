package ledger

import (
	"context"

	"github.com/semel/semel/internal/gather"
	"github.com/semel/semel/internal/store"
)

// writes is where the memos, intents and outcomes of all a consumer's runs meet.
type writes struct {
	memos   gather.Line[*store.NewMemo]
	intents gather.Line[*store.Intent]
	changes gather.Line[*store.Change]
}

// write commits w, with whatever else waits in its line. If Postgres refuses the
// shared statement, each write is sent again alone, and meets only its own failure.
func write[T any](ctx context.Context, host Host, line *gather.Line[T], w gather.Write[T], commit func(context.Context, []T) error) error {
	send := func(items []T) error {
		ctx, cancel := host.Borrow(ctx)
		defer cancel()
		return commit(ctx, items)
	}
	shared, err := line.Do(w, send)
	if shared && store.NotCommitted(err) {
		return send([]T{w.Item})
	}
	return err
}

func (l *Ledger) putMemo(ctx context.Context, m *store.NewMemo) error {
	return write(ctx, l, &l.writes.memos, gather.Write[*store.NewMemo]{Item: m, Row: m.ID, Bytes: len(m.Value)},
		func(ctx context.Context, memos []*store.NewMemo) error {
			return l.Store.PutMemos(ctx, l.Consumer, memos)
		})
}

func (l *Ledger) putIntent(ctx context.Context, in *store.Intent) error {
	if in.Guard != nil { // It calls the user's code, under a lock.
		ctx, cancel := l.Borrow(ctx)
		defer cancel()
		return l.Store.IntendGuarded(ctx, l.LeaseLength, in)
	}
	return write(ctx, l, &l.writes.intents, gather.Write[*store.Intent]{Item: in, Row: in.Record.ID, Bytes: len(in.Record.Input)},
		func(ctx context.Context, intents []*store.Intent) error {
			return l.Store.Intend(ctx, l.LeaseLength, intents)
		})
}

func (l *Ledger) putChange(ctx context.Context, c store.Change) (changed bool, err error) {
	err = write(ctx, l, &l.writes.changes, gather.Write[*store.Change]{Item: &c, Row: c.ID, Bytes: len(c.Output)}, l.Store.ChangeEffects)
	return c.Changed, err
}
