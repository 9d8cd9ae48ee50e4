package request

import (
	"errors"
	"maps"
	"strings"

	"github.com/semel/semel"
)

// ErrNoScopeRule is the error for a server that cannot tell its callers apart.
var ErrNoScopeRule = errors.New("semel: Config.Scope or Config.Trust is required, so that one caller never gets another's response; " +
	"with a single tenant, let Scope return an empty string")

// Claim reports whether a header says what only a trusted caller may: whose
// request this is, and where it came from. A hop is no claim, since like the
// key it only picks one of the caller's own requests.
func Claim(name string) bool {
	name = strings.TrimSuffix(strings.ToLower(name), "-bin")
	return strings.EqualFold(name, semel.HeaderScope) || strings.EqualFold(name, semel.HeaderRoot) || strings.EqualFold(name, semel.HeaderParent)
}

// DropClaims removes the claims from header.
func DropClaims(header map[string][]string) {
	maps.DeleteFunc(header, func(name string, _ []string) bool { return Claim(name) })
}

// Incoming reads a request's identity, whose key may be empty. For a caller
// that is not trusted, header must hold no claims, and scope names the tenant;
// a nil scope turns that caller away.
func Incoming(header map[string][]string, trusted bool, scope func() (string, error)) (semel.Identity, *Problem) {
	id, err := semel.FromHeader(header)
	if errors.Is(err, semel.ErrNoKey) {
		// A key may yet be made for the other parts, which are still unchecked.
		keyed := id
		keyed.Key = "-"
		err = keyed.Validate()
	}
	if err != nil {
		return semel.Identity{}, &Problem{Code: CodeKeyInvalid, Detail: "The request has an " + err.Error() + "."}
	}
	if trusted {
		return id, nil
	}
	if scope != nil {
		if id.Scope, err = scope(); err == nil {
			if _, err = scopeOnly(id); err == nil {
				return id, nil
			}
		}
	}
	return semel.Identity{Key: id.Key}, &Problem{Code: CodeNoScope, Detail: "The server cannot tell whose request this is."}
}

// KeyMissing is the problem of a request that needs a key and has none.
func KeyMissing() *Problem {
	return &Problem{Code: CodeKeyMissing, Detail: "This request needs an " + semel.HeaderKey + ". Make one for the operation, and send it with every retry."}
}
