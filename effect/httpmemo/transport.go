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
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/request"
)

type nameKey struct{}

// Name returns a context for one request, whose response is kept as the memo of
// that name. As with [effect.Memo], each of a task's requests needs its own.
func Name(ctx context.Context, name string) context.Context {
	return context.WithValue(ctx, nameKey{}, name)
}

// Transport is an [http.RoundTripper] for requests that change nothing, but are
// answered differently each time. The zero value is ready to use.
//
// A request with a [Name] is sent only if the task has no response under that
// name. Only a whole response with a 2xx status is stored. Any other reaches the
// caller as it is. Nothing of the request is stored, and no cookie.
//
// An event stream reaches the caller as it comes, except for its last events,
// which wait until it is stored. Act on a stream only after it has ended with no
// error. One that is closed early is not stored.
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
}

var (
	errUnnamed = errors.New("semel: the request has no name, so a rerun would get another answer; give it a context from httpmemo.Name")
	errTwin    = errors.New("semel: another run has stored its own response under this name meanwhile")
)

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	base := cmp.Or(t.Base, http.DefaultTransport)
	name, named := req.Context().Value(nameKey{}).(string)
	inHandler := journal.FromContext(req.Context()) != nil
	switch {
	case !named && inHandler && !request.SafeMethod(req.Method):
		closeBody(req)
		return nil, semel.Permanent(errUnnamed)
	case !named:
		return base.RoundTrip(req)
	}
	limit := t.Limit
	if limit == (effect.Limit{}) {
		limit.Name = req.URL.Host
	}
	x := &exchange{base: base, req: req, first: make(chan reply, 1), ended: make(chan struct{})}
	go x.run(name, limit)
	first := <-x.first
	return first.resp, first.err
}

// reply is what RoundTrip returns.
type reply struct {
	resp *http.Response
	err  error
}

// exchange is one request with a name. It outlives RoundTrip while a stream is read.
type exchange struct {
	base  http.RoundTripper
	req   *http.Request
	first chan reply
	ended chan struct{}

	sent bool
	// live is the response that the server gave, if it was asked.
	live *http.Response
	// body is all of a success, as far as it has been read.
	body []byte
	// pipe is set once the caller has the response, and reads its body from there.
	pipe *io.PipeWriter
	// passed is how much of body the caller has had.
	passed int
}

func (x *exchange) run(name string, limit effect.Limit) {
	defer close(x.ended)
	var own record
	stored, err := effect.LimitedMemo(x.req.Context(), limit, name, func(context.Context) (record, error) {
		err := x.fetch()
		if err == nil {
			own = newRecord(x.live, x.body)
		}
		return own, err
	})
	if !x.sent {
		closeBody(x.req)
	}
	switch {
	case x.pipe != nil:
		if err == nil && !stored.sameBody(own) {
			err = semel.Definite(errTwin)
		}
		x.finishStream(err)
	case x.live != nil && x.live.StatusCode/100 != 2:
		x.first <- reply{resp: x.live}
	case err != nil:
		x.first <- reply{err: err}
	default:
		resp, err := stored.response(x.req) //nolint:bodyclose // The caller closes it.
		x.first <- reply{resp, err}
	}
}

// fetch returns nil if it has read a whole success.
func (x *exchange) fetch() error {
	sending, cancel := context.WithCancel(x.req.Context())
	out := x.req.Clone(sending)
	out.Header.Del("Accept-Encoding") // The transport then decompresses, and a stream's events can be read.
	x.sent = true
	resp, err := x.base.RoundTrip(out)
	if err != nil {
		cancel()
		return err
	}
	x.live = resp
	if resp.StatusCode/100 != 2 {
		body := resp.Body
		resp.Body = readCloser{body, func() error { defer cancel(); return body.Close() }}
		return failure(resp)
	}
	defer cancel()
	defer resp.Body.Close()
	if isJSON(resp) {
		return x.readDocument(resp.Body)
	}
	return x.readStream(resp, cancel)
}

// failure carries the wait that the server asks for to the limit.
func failure(resp *http.Response) error {
	head := &http.Response{StatusCode: resp.StatusCode, Header: resp.Header}
	return fmt.Errorf("not stored: %w", httpkey.Statuses{resp.StatusCode: semel.ClassDefinite}.Check(head))
}

type readCloser struct {
	io.Reader
	close func() error
}

func (r readCloser) Close() error { return r.close() }

func closeBody(req *http.Request) {
	if req.Body != nil {
		_ = req.Body.Close()
	}
}
