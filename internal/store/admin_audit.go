package store

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// AuditRecord is a row of audit.
type AuditRecord struct {
	Seq                  int64
	At                   time.Time
	Actor, Action        string
	Target               ID
	Consumer, Scope, Key string
	Detail               string
}

var insertAudit = newBulk(3, `target uuid, consumer text, scope text, key text, detail text`, `
	INSERT INTO {schema}.audit (actor, action, target, consumer, scope, key, detail)
	SELECT $1::text, $2::text, target, consumer, scope, key, detail FROM {rows}`)

// Audit records an action in the transaction that carries it out.
func (b *Batch) Audit(actor, action string, rows []AuditRecord) {
	b.queue(insertAudit.of(len(rows)), actor, action,
		column(rows, func(r AuditRecord) pgtype.UUID { return r.Target.arg() }),
		column(rows, func(r AuditRecord) string { return r.Consumer }),
		column(rows, func(r AuditRecord) string { return r.Scope }),
		column(rows, func(r AuditRecord) string { return r.Key }),
		column(rows, func(r AuditRecord) string { return r.Detail }))
}

// ReadAudit returns rows newest first, from below the given seq if that is not 0.
func (s *Store) ReadAudit(ctx context.Context, sel Selection, below int64) ([]AuditRecord, error) {
	var c conditions
	c.identity(sel, "target", `key = ?::text`)
	c.add(!sel.Since.IsZero(), `at >= ?::timestamptz`, sel.Since)
	c.add(!sel.Before.IsZero(), `at <= ?::timestamptz`, sel.Before)
	c.add(below != 0, `seq < ?::bigint`, below)
	return collect[AuditRecord](ctx, s, fmt.Sprintf(`SELECT seq, at, actor, action, target, consumer, scope, key, detail
		FROM {schema}.audit WHERE %s ORDER BY seq DESC LIMIT $%d::int`, &c, len(c.args)+1), append(c.args, sel.Limit)...)
}
