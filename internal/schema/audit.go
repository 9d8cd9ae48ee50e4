package schema

import (
	"github.com/semel/semel/internal/pg"
)

// AuditRecord is a row of admin_audit.
type AuditRecord struct {
	Actor                string
	Target               pg.ID
	Consumer, Scope, Key string
	// Parent is the key that sent a message.
	Parent string
	Detail string
}

// ConsumersOfKey is an array of the consumers that have the scope and the key of a row.
func ConsumersOfKey(row string) string {
	return `ARRAY(SELECT DISTINCT k.consumer FROM {schema}.task_keys k WHERE ` + KeyRange("k.id", row+".key") + `
		AND k.key = ` + row + `.key AND k.scope = ` + row + `.scope AND ` + HasArrived + `)`
}

var insertAudit = pg.NewBulk(`
	INSERT INTO {schema}.admin_audit (actor, action, target, consumer, scope, key, parent, detail, consumers)
	SELECT $1::text, $2::text, target, consumer, scope, key, nullif(parent, ''), detail,
		CASE WHEN consumer = '' AND key <> '' THEN `+ConsumersOfKey("r")+` END FROM {rows}`,
	pg.Text("parent", func(r AuditRecord) string { return r.Parent }),
	pg.UUID("target", func(r AuditRecord) pg.ID { return r.Target }),
	pg.Text("consumer", func(r AuditRecord) string { return r.Consumer }),
	pg.Text("scope", func(r AuditRecord) string { return r.Scope }),
	pg.Text("key", func(r AuditRecord) string { return r.Key }),
	pg.Text("detail", func(r AuditRecord) string { return r.Detail }))

// Audit records an action in the transaction that carries it out.
func Audit(b *pg.Batch, actor, action string, rows []AuditRecord) {
	insertAudit.Queue(b, rows, actor, action)
}
