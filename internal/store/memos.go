package store

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
)

// Memo returns a stored value, or nil. foreignTask is the task that asks, if the memo
// is under another identity than its own. The memo is then kept until that task ends.
func (s *Store) Memo(ctx context.Context, id, foreignTask ID) (value []byte, err error) {
	err = s.do(ctx, func(b *Batch) {
		if !foreignTask.IsZero() {
			b.queue(`INSERT INTO {schema}.memo_callers (memo, task)
				SELECT id, $2::uuid FROM {schema}.memos WHERE id = $1::uuid FOR KEY SHARE ON CONFLICT DO NOTHING`, id.arg(), foreignTask.arg())
		}
		each(b.queue(`SELECT value FROM {schema}.memos WHERE id = $1::uuid`, id.arg()),
			func(rows pgx.Rows) error { return rows.Scan(&value) })
	})
	return value, err
}

// NewMemo is a value to store.
type NewMemo struct {
	ID       ID
	Identity semel.Identity
	Name     string
	Value    []byte
	// Stored is the answer. It is false if the memo already had a value, which stands.
	Stored bool
}

var putMemos = newBulk(2, `id uuid, scope text, key text, hop text, name text, value bytea`, `
	INSERT INTO {schema}.memos (id, consumer, scope, key, hop, name, value)
	SELECT id, $1::text, scope, key, hop, name, value FROM {rows} ON CONFLICT (id) DO NOTHING RETURNING id`)

// PutMemos stores each value unless its memo has one.
func (s *Store) PutMemos(ctx context.Context, consumer string, memos []*NewMemo) error {
	s.Records.add(len(memos))
	return s.doShared(ctx, len(memos), func(b *Batch) {
		q := b.queue(putMemos.of(len(memos)), consumer,
			column(memos, func(m *NewMemo) pgtype.UUID { return m.ID.arg() }),
			column(memos, func(m *NewMemo) string { return m.Identity.Scope }),
			column(memos, func(m *NewMemo) string { return m.Identity.Key }),
			column(memos, func(m *NewMemo) string { return m.Identity.Hop }),
			column(memos, func(m *NewMemo) string { return m.Name }),
			column(memos, func(m *NewMemo) []byte { return m.Value }))
		returnedIDs(q, func(stored map[ID]bool) {
			for _, m := range memos {
				m.Stored = stored[m.ID]
			}
		})
	})
}
