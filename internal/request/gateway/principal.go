package gateway

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/text"
)

var (
	credentialName = regexp.MustCompile(`(?i)token|secret|passw|credential|apikey|(^|[-_])(key|pass|pat|jwt|auth|authorization)($|[-_])`)
	// notCredential is what looks like one, but is the gateway's own or differs
	// between two tries of one caller.
	notCredential = regexp.MustCompile(`(?i)^(mcp-.*|(x-)?idempotency-key|x-[cx]srf-token|ssh_auth_sock|database_url|pg[a-z]+|nats_.*|starship_.*)$`)
)

// upstreamName is the consumer that an upstream's records belong to. Only the
// hint is readable, since arguments and URLs may hold credentials.
func upstreamName(hint string, identity ...string) string {
	return "mcp:" + text.Clip(text.Safe(hint), 100) + ":" + digest.Hex("semel/upstream/v1", identity...)[:16]
}

// scopeOfRequest is the principal of an HTTP request.
func (r Rules) scopeOfRequest(header http.Header) string {
	var found []string
	for name, values := range header {
		if r.isCredential(name) {
			found = append(found, strings.ToLower(name)+"="+strings.Join(values, ","))
		}
	}
	// Cookies change too freely to count beside a real credential.
	if cookies := header.Values("Cookie"); len(found) == 0 && len(r.credentials) == 0 {
		found = slices.Clone(cookies)
	}
	return r.scope(found)
}

// scopeOfProcess is the principal of a server that gets its credentials from
// the environment.
func (r Rules) scopeOfProcess(environ []string) string {
	var found []string
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		guessed := len(r.credentials) == 0 && hasPassword(value) && !notCredential.MatchString(name)
		if guessed || r.isCredential(name) {
			found = append(found, variable)
		}
	}
	return r.scope(found)
}

func (r Rules) isCredential(name string) bool {
	if len(r.credentials) > 0 {
		return slices.ContainsFunc(r.credentials, func(listed string) bool { return strings.EqualFold(listed, name) })
	}
	return credentialName.MatchString(name) && !notCredential.MatchString(name)
}

func hasPassword(value string) bool {
	u, err := url.Parse(value)
	return err == nil && u.User != nil
}

func (r Rules) scope(credentials []string) string {
	switch {
	case r.principal != "":
		return r.principal
	case len(credentials) == 0:
		return ""
	}
	slices.Sort(credentials)
	return digest.Hex("semel/principal/v1", credentials...)
}
