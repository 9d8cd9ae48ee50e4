package tasks

import (
	"context"
	"errors"
	"fmt"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/meant"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/task"
)

// ErrNoScope means that the context has no scope, and only tasks that have one have the key. Nothing
// was sent, and the transaction is still usable. Give the scope with [semel.WithScope], also if it is the empty one.
var ErrNoScope = errors.New("no scope was given, and only tasks in a scope have the key")

// refuseForgottenScope names no scope, since its error may reach a sender who is no operator.
func refuseForgottenScope(ctx context.Context, key string, send func(context.Context, func(*pg.Batch)) error) error {
	if semel.FromContext(ctx).Scope != "" || meant.IsEmptyScope(ctx) {
		return nil
	}
	var scopes []string
	if err := send(ctx, func(b *pg.Batch) { task.ReadForgottenScopes(b, key, &scopes) }); err != nil || len(scopes) == 0 {
		return err
	}
	return semel.Permanent(fmt.Errorf("%w; give its scope, which `semel inspect` shows, or say that the empty one is meant", ErrNoScope))
}
