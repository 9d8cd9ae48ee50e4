package store

import "github.com/jackc/pgx/v5"

// PendingMessage reads the subject and payload of an unfinished task. It leaves them
// as they are if the task has finished, or has no message.
func (b *Batch) PendingMessage(id ID, into *Message) {
	each(b.queue(`SELECT subject, payload FROM {schema}.pending WHERE id = $1::uuid AND envelope IS NOT NULL`, id.arg()),
		func(rows pgx.Rows) error { return rows.Scan(&into.Subject, &into.Payload) })
}
