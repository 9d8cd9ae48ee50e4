// Package httpmemo memoises HTTP responses, such as a model's, as they came over
// the wire. An SDK that takes an [http.Client] works unchanged, and a rerun of the
// task decodes the same bytes.
//
//	client := openai.NewClient(option.WithHTTPClient(&http.Client{Transport: &httpmemo.Transport{}}))
//	reply, err := client.Chat.Completions.New(httpmemo.Name(ctx, "turn-1"), params)
package httpmemo

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/request"
)

type nameKey struct{}

// Name returns a context whose requests are kept as memos: the first under that name, and
// the next as "name #2". So a loop that an SDK owns needs one name. Requests that overlap
// are told apart by their bodies.
func Name(ctx context.Context, name string) context.Context {
	return context.WithValue(ctx, nameKey{}, name)
}

// Transport is an [http.RoundTripper] for requests that change nothing, but are
// answered differently each time. The zero value is ready to use.
//
// A request with a [Name] is sent only if the task has no response under that
// name. Only a whole answer with a 2xx status is stored. Any other status reaches
// the caller as it is, and an error inside a 2xx reaches it as an error. Only a hash
// of the request is stored, and no cookie. A request for a token passes through.
//
// A stream's text reaches the caller as it comes. Its tool calls and its end wait
// until it is stored. Closing it early waits up to a minute for that. If the caller
// has read no error and it cannot be stored, the run's later steps are refused.
//
// A request with no name passes through, unless a handler makes it with a method
// such as POST. That is refused, since a rerun would get another answer.
type Transport struct {
	// Base sends the requests. The default is [http.DefaultTransport].
	Base http.RoundTripper
	// Limit bounds the requests over all processes, and a response with Retry-After holds
	// back every request under it. The default sets no rate, and is named after the
	// request's host, so that Retry-After holds back the requests to that host.
	Limit effect.Limit
	// Judge adds a format, or overrules a built-in one. It sees each part of a 2xx
	// response in order, and leaves a part to the built-in formats with [Unrecognised].
	// Those are OpenAI's, Anthropic's, Gemini's, Ollama's and Bedrock's. A stream in no
	// known format reaches the caller only once it is stored.
	Judge func(Part) Verdict
	// IsTokenRequest adds to the requests that are known to fetch a credential: those of
	// OAuth, AWS STS and the clouds' metadata services. They pass through, with or
	// without a name, and do not count towards Limit. It must not read the body.
	IsTokenRequest func(*http.Request) bool
}

var errUnnamed = errors.New("semel: the request has no name, so a rerun would get another answer; give it a context from httpmemo.Name")

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	base := cmp.Or(t.Base, http.DefaultTransport)
	name, named := req.Context().Value(nameKey{}).(string)
	needsName := journal.FromContext(req.Context()) != nil && !request.SafeMethod(req.Method)
	if !named && !needsName {
		return base.RoundTrip(req)
	}
	req, body, err := peekBody(req)
	switch {
	case err != nil:
		return nil, err
	case asksForToken(req, body), t.IsTokenRequest != nil && t.IsTokenRequest(req):
		return base.RoundTrip(req) // An SDK fetches its token with the context of the request that needs it.
	case !named:
		closeBody(req)
		return nil, semel.Permanent(errUnnamed)
	}
	limit := t.Limit
	if limit == (effect.Limit{}) {
		limit.Name = req.URL.Host
	}
	if err := cmp.Or(text.CheckName("the memo's name", name), journal.Limit(limit).Check()); err != nil {
		closeBody(req)
		return nil, semel.Permanent(err)
	}
	x := &exchange{base: base, judge: t.Judge, req: req, question: questionOf(req, body), first: make(chan reply, 1)}
	go x.run(name, limit)
	first := <-x.first
	return first.resp, first.err
}

// questionOf leaves out the host and the query, which can hold a key that is rotated.
func questionOf(req *http.Request, body []byte) []byte {
	hash := sha256.New()
	fmt.Fprintf(hash, "%s %s\n", req.Method, req.URL.Path)
	switch {
	case body != nil, req.Body == nil, req.Body == http.NoBody:
		hash.Write(body)
	case req.GetBody == nil:
		return nil
	default:
		again, err := req.GetBody()
		if err != nil {
			return nil
		}
		defer again.Close()
		if _, err := io.Copy(hash, again); err != nil {
			return nil
		}
	}
	return hash.Sum(nil)
}
