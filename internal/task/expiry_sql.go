package task

import (
	"context"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// markBegun records that a leased task can no longer expire.
func markBegun(ctx context.Context, db *pg.DB, l schema.Lease) (held bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`UPDATE {schema}.task_pending SET may_expire = false WHERE id = $1::uuid AND token = $2::uuid`, l.ID.Arg(), l.Token.Arg()).
			Exec(pg.Affected(&held))
	})
	return held, err
}
