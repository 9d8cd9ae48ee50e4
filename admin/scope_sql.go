package admin

import (
	"context"
	"slices"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// namedScopes is the most scopes that a refusal names.
const namedScopes = 10

// CheckEmptyScope is for a key that was given with no scope. It returns [ErrInvalid], naming the
// scopes, if only others have a task with the key. The scope is never guessed, since one
// tenant's answer must not reach another's task.
func (a *Admin) CheckEmptyScope(ctx context.Context, key string) error {
	key = a.keyMeant(ctx, key)
	if err := checkAddress("", key); err != nil {
		return err
	}
	ctx, cancel := a.bounded(ctx, 1)
	defer cancel()
	type row struct{ Scope string }
	rows, err := pg.Collect[row](ctx, a.db, `SELECT scope FROM {schema}.task_keys WHERE `+withKey+` AND `+schema.HasArrived+`
		UNION SELECT scope FROM {schema}.task_pending WHERE key = $1::text UNION SELECT scope FROM `+queuedWithKey+`
		UNION SELECT scope FROM `+message.UnsentMessages+` o WHERE key = $1::text ORDER BY 1 LIMIT $2::int`, key, namedScopes)
	if err != nil {
		return a.failed(ctx, "find the scopes of "+key, err)
	}
	scopes := pg.ColumnOf(rows, func(r row) string { return r.Scope })
	if len(scopes) == 0 || slices.Contains(scopes, "") {
		return nil
	}
	return invalid("no scope was given, and the key %q is known only in %q; give its scope", key, scopes)
}
