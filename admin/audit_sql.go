package admin

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// readAudit returns entries and their places, newest first, from below the given place if that is not 0.
func readAudit(ctx context.Context, db *pg.DB, sel selection, below int64) (entries []AuditEntry, seqs []int64, err error) {
	var c conditions
	// An action that was sent to a key names no consumer. It concerns those that had the key then, or have it now.
	c.add(sel.Consumer != "", `(consumer = ?::text OR ?::text = ANY (consumers)
		OR consumer = '' AND key <> '' AND ?::text = ANY (`+schema.ConsumersOfKey("a")+`))`, sel.Consumer)
	sel.Consumer = ""
	c.identity(sel, "target", `(key = ?::text OR parent = ?::text)`)
	c.add(!sel.Since.IsZero(), `at >= ?::timestamptz`, sel.Since)
	c.add(!sel.Before.IsZero(), `at <= ?::timestamptz`, sel.Before)
	c.add(below != 0, `seq < ?::bigint`, below)
	entries, err = scanAll(ctx, db, func(rows pgx.Rows, e *AuditEntry) error {
		seqs = append(seqs, 0)
		return rows.Scan(&seqs[len(seqs)-1], &e.At, &e.Actor, &e.Action, &e.Target, &e.Consumer, &e.Scope, &e.Key, &e.Detail)
	}, fmt.Sprintf(`SELECT seq, at, actor, action, target::text, consumer, scope, key, detail
		FROM {schema}.admin_audit a WHERE %s ORDER BY seq DESC LIMIT $%d::int`, &c, len(c.args)+1), append(c.args, sel.Limit)...)
	return entries, seqs, err
}
