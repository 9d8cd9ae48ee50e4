package semel

import (
	"context"
	"fmt"
	"strings"

	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/meant"
)

// Identity says which operation a task or request belongs to. A consumer runs
// each (Scope, Key, Hop) once; Root and Parent only record where it came from.
type Identity struct {
	// Key names one intent: 1 to 255 bytes of UTF-8, case-sensitive, with no
	// control characters.
	Key string
	// Scope is the tenant. Equal keys in different scopes have nothing to do
	// with each other.
	Scope string
	// Hop is empty at the entry point and changes with every handoff, so that
	// a task which returns to an earlier agent is no duplicate.
	Hop string
	// Root is the entry point's key. It is empty at the entry point itself.
	Root string
	// Parent is the sender's key. It is empty at the entry point.
	Parent string
}

// Validate returns an error that wraps [ErrNoKey] or [ErrInvalidKey] if id
// cannot be used.
func (id Identity) Validate() error {
	if id.Key == "" {
		return ErrNoKey
	}
	if strings.TrimSpace(id.Key) == "" {
		return fmt.Errorf("%w: the key is blank", ErrInvalidKey)
	}
	for i, part := range id.parts() {
		if err := checkPart(*part); err != nil {
			return fmt.Errorf("%w: %s %w", ErrInvalidKey, identityHeaders()[i], err)
		}
	}
	return nil
}

// Child returns the identity of a new operation that the consumer called
// sender starts under the given name. Its key is derived, so a rerun gives the
// same child and two names give two.
func (id Identity) Child(sender, name string) Identity {
	child := id.next()
	child.Key = digest.Hex("semel/child/v1", sender, id.Scope, id.Key, id.Hop, name)
	return child
}

// Handoff returns the identity under which the consumer called sender passes
// this same operation on: the key stays and the hop changes.
func (id Identity) Handoff(sender, name string) Identity {
	next := id.next()
	next.Key = id.Key
	next.Hop = digest.Hex("semel/hop/v1", id.Hop, sender, name)
	return next
}

func (id Identity) next() Identity {
	next := Identity{Scope: id.Scope, Root: id.Root, Parent: id.Key}
	if next.Root == "" {
		next.Root = id.Key
	}
	return next
}

// parts lists the fields in the order of identityHeaders.
func (id *Identity) parts() [5]*string {
	return [5]*string{&id.Key, &id.Scope, &id.Hop, &id.Root, &id.Parent}
}

type identityKey struct{}

// NewContext returns a context that carries id.
func NewContext(ctx context.Context, id Identity) context.Context {
	return context.WithValue(ctx, identityKey{}, id)
}

// FromContext returns the identity that ctx carries. Its Key is empty if there
// is none. Every handler's context carries its task's.
func FromContext(ctx context.Context) Identity {
	id, _ := ctx.Value(identityKey{}).(Identity)
	return id
}

// WithKey returns a context for a new operation with the given key. It keeps
// the scope of ctx, and has no hop or lineage.
func WithKey(ctx context.Context, key string) context.Context {
	return NewContext(ctx, Identity{Key: key, Scope: FromContext(ctx).Scope})
}

// WithScope returns a context whose identity belongs to the given tenant.
func WithScope(ctx context.Context, scope string) context.Context {
	id := FromContext(ctx)
	id.Scope = scope
	if scope == "" {
		ctx = meant.EmptyScope(ctx)
	}
	return NewContext(ctx, id)
}
