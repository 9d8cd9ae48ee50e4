package proxy

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/request"
)

// formerScopeHeaders made the default scope in schema versions 1 and 2.
var formerScopeHeaders = []string{"Authorization", "X-Api-Key"}

// scopeHeaders is those by which the owner has said who a caller is. With none, all
// callers have the empty scope, and each call has who asked in its input.
func (p *Proxy) scopeHeaders() []string {
	if p.cfg.TrustScope {
		return []string{semel.HeaderScope}
	}
	return p.cfg.ScopeHeaders
}

// unidentified reports whether the request has nothing that the owner has named. The
// name may be mistyped, so such callers are not taken for one.
func (w *write) unidentified() bool { return !w.cfg.TrustScope && w.id.Scope == "" }

// scopeBy is a hash of headers, which keeps credentials out of the tables. It is a stored format.
func scopeBy(names []string, r *http.Request) string {
	names = slices.Clone(names)
	for i, name := range names {
		names[i] = strings.ToLower(name)
	}
	slices.Sort(names)
	var parts []string
	for _, name := range names {
		values := r.Header.Values(name)
		if name == "host" {
			values = []string{r.Host}
		}
		for _, value := range values {
			parts = append(parts, name, value)
		}
	}
	if len(parts) == 0 {
		return ""
	}
	return digest.Hex("semel/caller/v1", parts...)
}

// choose returns the call that the request repeats, or why it is refused. With neither, it is new.
func (w *write) choose(calls []*call) (*call, *request.Problem) {
	var refusal *request.Problem
	var own []*call
	for _, c := range calls {
		if c.name != w.cfg.Name {
			continue
		}
		switch differing, apart := w.compareCaller(c); {
		case apart:
		case len(differing) > 0:
			refusal = otherCaller(differing)
		default:
			own = append(own, c)
		}
	}
	if i := slices.IndexFunc(own, w.repeats); i >= 0 {
		return own[i], nil
	}
	switch {
	case len(own) > 0:
		return nil, request.Conflict()
	case refusal != nil:
		return nil, refusal
	}
	return nil, w.refusalForOtherName(calls)
}

// compareCaller returns the headers in which the request differs from the one that made c. The
// two are apart if the owner has said that they are different callers, with keys of their own.
func (w *write) compareCaller(c *call) (differing []string, apart bool) {
	named, formerScope := w.scopeHeaders(), scopeBy(formerScopeHeaders, w.r)
	switch {
	case w.unidentified() && c.input.Asker != nil:
		return c.input.Asker.Differences(w.asker), false
	case len(named) == 0 && (c.scope == formerScope || c.erased() && c.scope == ""):
		return nil, false
	case len(named) == 0:
		return []string{strings.Join(formerScopeHeaders, " or ")}, false

	// The rest is for calls that were made before the owner named the headers, or may have been.
	case c.input.Asker != nil:
		return w.compareNamed(c.input.Asker, named)
	case c.scope == w.id.Scope:
		return nil, false
	case c.input.OfContent || c.scope != formerScope || !w.repeats(c):
		return nil, true
	case c.scope == "":
		return named, false // Its caller may have had these headers, or not.
	}
	return nil, false
}

func (w *write) compareNamed(first request.Asker, named []string) (differing []string, apart bool) {
	var unrecorded []string
	for _, name := range named {
		switch name = http.CanonicalHeaderKey(name); {
		case first[name] != w.asker[name]:
			differing = append(differing, name)
		case first[name] == "" && scopeBy([]string{name}, w.r) != "":
			unrecorded = append(unrecorded, name)
		}
	}
	if len(differing) == 0 {
		return unrecorded, false
	}
	return differing, w.id.Scope != "" // Otherwise the two would share a record.
}

func otherCaller(differing []string) *request.Problem {
	return &request.Problem{Code: request.CodeOtherCaller, Detail: "This key was first used by a request that differs in the headers " +
		request.ListNames(differing) + ". That may be another caller, so this request was not forwarded, and is not shown the response. " +
		"If it is a retry, the first may have taken effect: send it with the first one's headers, or have the proxy's owner say " +
		"which headers identify a caller, with --scope-header."}
}

// refusalForOtherName keeps an upstream that has moved from being sent a request again.
func (w *write) refusalForOtherName(calls []*call) *request.Problem {
	for _, c := range calls {
		if !w.unnamed || c.name == w.cfg.Name || !w.repeats(c) {
			continue
		}
		if _, apart := w.compareCaller(c); apart {
			continue
		}
		w.cfg.Logger.Warn("semel: the same key and request went through a proxy with another default name, so this one is refused; "+
			"if the upstream has moved, set --name to that name, and if it is another service, to a new one", "key", w.id.Key, "name", c.name)
		problem := &request.Problem{Code: request.CodeOtherName, Detail: "The same key and request went to an upstream at another address, " +
			"so this request was not forwarded. The proxy's owner must say whether that is the same service, with --name; see its log."}
		if c.state == journal.EffectCalling { // It may yet stand back, for this request's sake.
			problem.Code, problem.RetryAfter = request.CodeRunning, time.Second
		}
		return problem
	}
	return nil
}
