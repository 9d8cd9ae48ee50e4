package admin

import (
	"context"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/task"
)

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
	var scopes []string
	if err := a.db.Do(ctx, func(b *pg.Batch) { task.ReadForgottenScopes(b, key, &scopes) }); err != nil || len(scopes) == 0 {
		return a.failed(ctx, "find the scopes of "+key, err)
	}
	return invalid("no scope was given, and the key %q is known only in %q; give its scope", key, scopes)
}
