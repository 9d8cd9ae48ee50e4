package journal

import (
	"context"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
)

// EffectID is the id of an effect's record, and the reference of its calls.
func EffectID(name, scope, key, label string) pg.ID {
	return pg.HashID("semel/effect/v1", name, scope, key, label).AsUUID()
}

type formerLabelKey struct{}

// WithFormerLabel says under which label schema version 2 recorded the call that is made with ctx.
func WithFormerLabel(ctx context.Context, label string) context.Context {
	return context.WithValue(ctx, formerLabelKey{}, label)
}

// formerIDs is where else a call's record may be.
func formerIDs(ctx context.Context, req Request) (ids []pg.ID) {
	id := semel.FromContext(ctx)
	for _, name := range req.FormerNames {
		ids = append(ids, EffectID(name, id.Scope, id.Key, req.Label))
	}
	if label, ok := ctx.Value(formerLabelKey{}).(string); ok {
		for _, name := range append([]string{req.Name}, req.FormerNames...) {
			ids = append(ids, EffectID(name, id.Scope, id.Key, label))
		}
	}
	return ids
}

// UndoID is the id of the record of an effect's undo.
func UndoID(effect pg.ID) pg.ID { return pg.HashID("semel/undo/v1", effect.String()).AsUUID() }

// MemoID is the id of a task's memo.
func MemoID(consumer string, id semel.Identity, name string) pg.ID {
	return pg.HashID("semel/memo/v1", consumer, id.Scope, id.Key, id.Hop, name)
}

// LikenessID is what two calls share if they may be look-alikes.
func LikenessID(name, scope string, exact []string) pg.ID {
	return pg.HashID("semel/likeness/v1", append([]string{name, scope}, exact...)...)
}
