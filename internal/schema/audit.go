package schema

import (
	"github.com/semel/semel/internal/pg"
)

// AuditRecord is a row of admin_audit.
type AuditRecord struct {
	Actor                string
	Target               pg.ID
	Consumer, Scope, Key string
	Detail               string
}

var insertAudit = pg.NewBulk(`
	INSERT INTO {schema}.admin_audit (actor, action, target, consumer, scope, key, detail)
	SELECT $1::text, $2::text, target, consumer, scope, key, detail FROM {rows}`,
	pg.UUID("target", func(r AuditRecord) pg.ID { return r.Target }),
	pg.Text("consumer", func(r AuditRecord) string { return r.Consumer }),
	pg.Text("scope", func(r AuditRecord) string { return r.Scope }),
	pg.Text("key", func(r AuditRecord) string { return r.Key }),
	pg.Text("detail", func(r AuditRecord) string { return r.Detail }))

// Audit records an action in the transaction that carries it out.
func Audit(b *pg.Batch, actor, action string, rows []AuditRecord) {
	insertAudit.Queue(b, rows, actor, action)
}
