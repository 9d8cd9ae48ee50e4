package store

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// RecordContent stores the content fingerprint of a key that the transaction has
// claimed.
func (b *Batch) RecordContent(id ID, content []byte) {
	b.queue(`UPDATE {schema}.keys SET content_fingerprint = $2::bytea WHERE id = $1::uuid`, id.arg(), content)
}

// Fingerprints returns those of a key's bytes and of its content, or nil if the
// key is not known.
func (s *Store) Fingerprints(ctx context.Context, id ID) (ofBytes, ofContent []byte, err error) {
	err = s.do(ctx, func(b *Batch) {
		q := b.queue(`SELECT fingerprint, coalesce(content_fingerprint, fingerprint) FROM {schema}.keys WHERE id = $1::uuid`, id.arg())
		each(q, func(rows pgx.Rows) error { return rows.Scan(&ofBytes, &ofContent) })
	})
	return ofBytes, ofContent, err
}
