package journal

import (
	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
)

// EffectID is the id of an effect's record, and the reference of its calls.
func EffectID(name, scope, key, label string) pg.ID {
	return pg.HashID("semel/effect/v1", name, scope, key, label).AsUUID()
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
