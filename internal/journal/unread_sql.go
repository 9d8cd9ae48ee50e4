package journal

import (
	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Unread is a message of a mailbox that no wait has taken.
type Unread struct {
	Mailbox, ID string
	Payload     []byte
}

// ReadUnread calls found for each unread message of some keys, with the key's index. Those
// of one mailbox come in order. A message that has been erased is left out.
func ReadUnread(b *pg.Batch, keys []semel.Identity, found func(i int, m Unread)) {
	pg.Each(b.Queue(`SELECT wanted.n - 1, a.name, a.sent_id, a.value FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS wanted(scope, key, n),
			LATERAL (SELECT * FROM {schema}.journal_answers WHERE key = wanted.key AND scope = wanted.scope
				AND kind = 'mailbox' AND state = 'given' AND NOT taken OFFSET 0) a
		ORDER BY a.name, a.round`,
		pg.ColumnOf(keys, func(id semel.Identity) string { return id.Scope }), pg.ColumnOf(keys, func(id semel.Identity) string { return id.Key })),
		func(rows pgx.Rows) error {
			var i int
			var m Unread
			err := rows.Scan(&i, &m.Mailbox, &m.ID, &m.Payload)
			if err == nil && !schema.IsErased(m.Payload) {
				found(i, m)
			}
			return err
		})
}
