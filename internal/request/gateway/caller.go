package gateway

import (
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/request"
)

const defaultPrefix = "mcp:"

// defaultName is the consumer that an upstream's records belong to. Only the
// hint is readable, since arguments and URLs may hold credentials.
func defaultName(hint string, identity ...string) string {
	return defaultPrefix + text.Clip(text.Safe(hint), 100) + ":" + digest.Hex("semel/upstream/v1", identity...)[:16]
}

// caller is whom a message came from.
type caller struct {
	// named is set if the configuration says who a caller is. Otherwise scope is
	// empty, and only asker tells callers apart.
	named       bool
	scope       string
	credentials []string
	asker       request.Asker
	// guess is the scope that schema version 2 gave this caller by default.
	guess   string
	session string
}

func (r Rules) callerOfRequest(req *http.Request) caller {
	var all, guessed []string
	for name, values := range req.Header {
		setting := strings.ToLower(name) + "=" + strings.Join(values, ",")
		all = append(all, setting)
		if credentialName.MatchString(name) && !notCredential.MatchString(name) {
			guessed = append(guessed, setting)
		}
	}
	if len(guessed) == 0 {
		guessed = slices.Clone(req.Header.Values("Cookie"))
	}
	return r.caller(all, guessed, request.AskerOfRequest(req), req.Header.Get(headerSession))
}

// callerOfProcess takes the gateway's environment, and the part of it that the server gets.
func (r Rules) callerOfProcess(own, passed []string, session string) caller {
	var guessed []string
	for _, variable := range passed {
		name, value, _ := strings.Cut(variable, "=")
		u, err := url.Parse(value)
		hasUser := err == nil && u.User != nil
		if (hasUser || credentialName.MatchString(name)) && !notCredential.MatchString(name) {
			guessed = append(guessed, variable)
		}
	}
	return r.caller(own, guessed, request.AskerOfEnviron(passed), session)
}

// These made the guess of schema version 2, so they cannot change.
var (
	credentialName = regexp.MustCompile(`(?i)token|secret|passw|credential|apikey|(^|[-_])(key|pass|pat|jwt|auth|authorization)($|[-_])`)
	notCredential  = regexp.MustCompile(`(?i)^(mcp-.*|(x-)?idempotency-key|x-[cx]srf-token|ssh_auth_sock|database_url|pg[a-z]+|nats_.*|starship_.*)$`)
)

// caller takes headers or variables as NAME=value.
func (r Rules) caller(all, guessed []string, asker request.Asker, session string) caller {
	who := caller{named: r.principal != "" || r.credentials != nil, scope: r.principal, credentials: r.credentials,
		asker: asker, guess: scopeOf(guessed), session: session}
	if r.credentials != nil {
		who.scope = scopeOf(slices.DeleteFunc(slices.Clone(all), func(setting string) bool {
			name, _, _ := strings.Cut(setting, "=")
			return !who.isCredential(name)
		}))
	}
	return who
}

func scopeOf(credentials []string) string {
	if len(credentials) == 0 {
		return ""
	}
	slices.Sort(credentials)
	return digest.Hex("semel/principal/v1", credentials...)
}

func (who caller) isCredential(name string) bool {
	return slices.ContainsFunc(who.credentials, func(listed string) bool { return strings.EqualFold(listed, name) })
}

// conversation is the same for the messages whose ids and tools are the same. A
// session outlasts a token.
func (who caller) conversation() string {
	if who.named || who.session != "" {
		return digest.Hex("semel/conversation/v1", who.scope, who.session)
	}
	return digest.Hex("semel/conversation/v1", string(encode(who.asker)))
}

// standing is how a caller stands to a record.
type standing int

const (
	unclear  standing = iota // It may be the caller's or another's, so it is neither shown nor repeated.
	own                      // The caller made it.
	stranger                 // The configuration says that another did.
)

// standingTo also allows for records that were made under another configuration.
func (who caller) standingTo(r *record) standing {
	switch {
	case r.asker != nil:
		if s := who.standingToAsker(r.asker); s != stranger || r.Scope != who.scope { // In one scope, a key has one record.
			return s
		}
	case who.named && r.Scope == who.scope:
		return own
	case who.named && (r.described || r.Scope != who.guess):
		return stranger
	case !who.named && !r.described && r.Scope == who.guess:
		return own
	}
	return unclear
}

func (who caller) standingToAsker(asker request.Asker) standing {
	differing := who.asker.Differences(asker)
	known := slices.DeleteFunc(slices.Collect(maps.Keys(who.asker)), func(name string) bool { return !who.isCredential(name) })
	switch {
	case slices.ContainsFunc(differing, who.isCredential):
		return stranger
	case len(differing) == 0, len(known) > 0 && len(known) == len(who.credentials):
		return own
	}
	return unclear
}

// difference says, for a refusal, why a record's standing is unclear and what to do about it.
func (who caller) difference(r *record) string {
	differs := "that call was recorded under other credentials or settings"
	if r.asker != nil {
		differs = "the two differ in " + request.ListNames(who.asker.Differences(r.asker))
	}
	if who.named {
		return differs
	}
	return differs + "; the gateway's settings `credentials` and `principal` say who a caller is"
}
