package store

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
)

func (b *Batch) memo(id ID, value *[]byte) {
	each(b.queue(`SELECT value FROM {schema}.memos WHERE id = $1::uuid`, id.arg()),
		func(rows pgx.Rows) error { return rows.Scan(value) })
}

// Memo returns a stored value, or nil.
func (s *Store) Memo(ctx context.Context, consumer string, id semel.Identity, name string) (value []byte, err error) {
	err = s.do(ctx, func(b *Batch) { b.memo(MemoID(consumer, id, name), &value) })
	return value, err
}

// PutMemo stores a value unless there is one, and returns the one that stands.
func (s *Store) PutMemo(ctx context.Context, consumer string, id semel.Identity, name string, value []byte) (stored []byte, err error) {
	memo := MemoID(consumer, id, name)
	err = s.do(ctx, func(b *Batch) {
		b.queue(`INSERT INTO {schema}.memos (id, consumer, scope, key, hop, name, value)
			VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::text, $7::bytea) ON CONFLICT (id) DO NOTHING`,
			memo.arg(), consumer, id.Scope, id.Key, id.Hop, name, value)
		b.memo(memo, &stored)
	})
	return stored, err
}
