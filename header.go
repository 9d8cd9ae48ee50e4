package semel

import (
	"fmt"
	"strings"
)

// The headers that carry an [Identity]. They are read in any letter case.
const (
	HeaderKey    = "Idempotency-Key"
	HeaderScope  = "Semel-Scope"
	HeaderHop    = "Semel-Hop"
	HeaderRoot   = "Semel-Root"
	HeaderParent = "Semel-Parent"
)

// HeaderExpires has the time, in RFC 3339, by which a task must begin. One that has not
// never runs, and ends as expired. It is read in any letter case.
const HeaderExpires = "Semel-Expires"

func identityHeaders() [5]string {
	return [5]string{HeaderKey, HeaderScope, HeaderHop, HeaderRoot, HeaderParent}
}

// FromHeader reads an identity from NATS, HTTP or gRPC headers. Values may be
// bare or quoted. Without a key header it returns the other parts and
// [ErrNoKey]; any other error wraps [ErrInvalidKey].
func FromHeader(header map[string][]string) (Identity, error) {
	var id Identity
	var seen [5]bool
	parts := id.parts()
	for name, values := range header {
		for i, want := range identityHeaders() {
			if len(name) != len(want) || !strings.EqualFold(name, want) {
				continue
			}
			for _, raw := range values {
				value, err := unquote(raw)
				if err != nil {
					return Identity{}, fmt.Errorf("%w: %s %w", ErrInvalidKey, want, err)
				}
				if seen[i] && value != *parts[i] {
					return Identity{}, fmt.Errorf("%w: %s is given twice, with different values", ErrInvalidKey, want)
				}
				seen[i], *parts[i] = true, value
			}
		}
	}
	if seen[0] && id.Key == "" {
		return id, fmt.Errorf("%w: %s is empty", ErrInvalidKey, HeaderKey)
	}
	return id, id.Validate()
}

// SetHeader writes id into header, in place of any identity that it held.
func (id Identity) SetHeader(header map[string][]string) {
	for i, part := range id.parts() {
		want := identityHeaders()[i]
		for name := range header {
			if len(name) == len(want) && strings.EqualFold(name, want) {
				delete(header, name)
			}
		}
		if *part != "" {
			header[want] = []string{quote(*part)}
		}
	}
}
