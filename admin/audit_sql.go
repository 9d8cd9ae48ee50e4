package admin

import (
	"context"
	"fmt"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// readAudit returns rows newest first, from below the given seq if that is not 0.
func readAudit(ctx context.Context, db *pg.DB, sel selection, below int64) ([]schema.AuditRecord, error) {
	var c conditions
	c.identity(sel, "target", `key = ?::text`)
	c.add(!sel.Since.IsZero(), `at >= ?::timestamptz`, sel.Since)
	c.add(!sel.Before.IsZero(), `at <= ?::timestamptz`, sel.Before)
	c.add(below != 0, `seq < ?::bigint`, below)
	return pg.Collect[schema.AuditRecord](ctx, db, fmt.Sprintf(`SELECT seq, at, actor, action, target, consumer, scope, key, detail
		FROM {schema}.admin_audit WHERE %s ORDER BY seq DESC LIMIT $%d::int`, &c, len(c.args)+1), append(c.args, sel.Limit)...)
}
