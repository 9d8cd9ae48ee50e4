package journal

import (
	"context"

	"github.com/semel/semel/internal/pg"
)

// writes is where the memos, intents and outcomes of all a consumer's runs meet.
type writes struct {
	memos   pg.Gatherer[*NewMemo]
	intents pg.Gatherer[*Intent]
	changes pg.Gatherer[*Change]
}

// write commits w, with whatever else waits in its line. If Postgres refuses the
// shared statement, each write is sent again alone, and meets only its own failure.
func write[T any](ctx context.Context, host Host, line *pg.Gatherer[T], w pg.GatheredWrite[T], commit func(context.Context, []T) error) error {
	send := func(items []T) error {
		ctx, cancel := host.Borrow(ctx)
		defer cancel()
		return commit(ctx, items)
	}
	shared, err := line.Do(w, send)
	if shared && pg.NotCommitted(err) {
		return send([]T{w.Item})
	}
	return err
}

func (l *Ledger) putMemo(ctx context.Context, m *NewMemo) error {
	return write(ctx, l, &l.writes.memos, pg.GatheredWrite[*NewMemo]{Item: m, Row: m.ID, Bytes: len(m.Value)},
		func(ctx context.Context, memos []*NewMemo) error {
			return storeMemos(ctx, l.DB, l.Consumer, memos)
		})
}

func (l *Ledger) putIntent(ctx context.Context, in *Intent) error {
	if in.Guard != nil { // It calls the user's code, under a lock.
		ctx, cancel := l.Borrow(ctx)
		defer cancel()
		return intendGuarded(ctx, l.DB, l.LeaseLength, in)
	}
	return write(ctx, l, &l.writes.intents, pg.GatheredWrite[*Intent]{Item: in, Row: in.Record.ID, Bytes: len(in.Record.Input)},
		func(ctx context.Context, intents []*Intent) error {
			return intend(ctx, l.DB, l.LeaseLength, intents)
		})
}

func (l *Ledger) putChange(ctx context.Context, c Change) (changed bool, err error) {
	err = write(ctx, l, &l.writes.changes, pg.GatheredWrite[*Change]{Item: &c, Row: c.ID, Bytes: len(c.Output)},
		func(ctx context.Context, changes []*Change) error { return ApplyChanges(ctx, l.DB, changes) })
	return c.Changed, err
}
