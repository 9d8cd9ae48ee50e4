package httpmemo

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/redact"
)

var (
	errTwin  = errors.New("semel: another run has stored its own response under this name meanwhile")
	errToken = tokenError{}
)

// tokenError is no failure of the step, so that a rerun does not replay it.
type tokenError struct{}

func (tokenError) Error() string { return "not stored: the response holds a credential" }
func (tokenError) HaltsRun()     {}

// failedResponse is a response that is no answer, as a rerun gets it if the run went on.
type failedResponse struct {
	Text     string
	Response record
}

func (f *failedResponse) Error() string { return f.Text }

// reply is what RoundTrip returns.
type reply struct {
	resp *http.Response
	err  error
}

// exchange is one request with a name. It outlives RoundTrip while a stream is read.
type exchange struct {
	base  http.RoundTripper
	judge func(Part) Verdict
	req   *http.Request
	first chan reply
	// question is a hash of the request, or nil if its body cannot be read twice.
	question []byte

	sent bool
	// fetched is the whole answer that the server gave, if it did.
	fetched record
	// unstored is a response that is no answer, and goes to the caller as it is.
	unstored *http.Response
	// live is set once the caller has the response, and reads its body from there.
	live *liveBody
	// liveStored tells the run that it may act on what live has shown.
	liveStored func()
	// shown is how much of the body live has had, and rest is what waits for the store.
	shown int
	rest  []byte
}

// remember returns the next response under the name, and fetches it if the task has none.
func (x *exchange) remember(name string, limit effect.Limit) (stored record, err error) {
	ctx := x.req.Context()
	run, err := journal.Enter(ctx)
	if err != nil {
		return stored, err
	}
	err = run.RememberNext(ctx, journal.Memo{
		Name: name, Limit: journal.Limit(limit), Question: x.question,
		Make:   func(context.Context) error { return x.fetch() },
		Encode: x.fetched.encode,
		Read:   func(data []byte) error { return json.Unmarshal(data, &stored) },
	})
	if failed, ok := errors.AsType[*failedResponse](err); ok && !x.sent {
		return failed.Response, nil
	}
	return stored, err
}

func (x *exchange) run(name string, limit effect.Limit) {
	stored, err := x.remember(name, limit)
	if !x.sent {
		closeBody(x.req)
	}
	switch {
	case x.live != nil && err != nil:
		x.live.finish(err)
	case x.live != nil && !stored.sameBody(x.fetched):
		x.live.finish(semel.Definite(errTwin))
	case x.live != nil:
		x.liveStored()
		x.live.write(x.rest)
		x.live.finish(io.EOF)
	case x.unstored != nil:
		x.first <- reply{resp: x.unstored}
	case err != nil:
		x.first <- reply{err: err}
	case stored.Gzip != nil && stored.sameBody(x.fetched): // It need not be unpacked.
		x.first <- reply{resp: newResponse(x.req, stored.Status, stored.Header, x.rest)} //nolint:bodyclose // The caller closes it.
	default:
		resp, err := stored.response(x.req) //nolint:bodyclose // The caller closes it.
		x.first <- reply{resp, err}
	}
}

// fetch returns nil if it has read a whole answer.
func (x *exchange) fetch() error {
	sending, cancel := context.WithCancel(x.req.Context())
	out := x.req.Clone(sending)
	out.Header.Del("Accept-Encoding") // The transport then decompresses, and the body can be judged.
	x.sent = true
	resp, err := x.base.RoundTrip(out)
	if err != nil {
		cancel()
		return err
	}
	if resp.StatusCode/100 != 2 {
		body := resp.Body
		head, _ := io.ReadAll(io.LimitReader(body, readableUpTo)) // The caller meets any error as it reads on.
		resp.Body = readCloser{io.MultiReader(bytes.NewReader(head), body), func() error { defer cancel(); return body.Close() }}
		return x.fail(resp, head)
	}
	defer cancel()
	defer resp.Body.Close()

	body, err := readBody(x.req, resp, x.judge, func(data []byte) { x.show(resp, cancel, data) })
	reported, isReported := errors.AsType[*reportedError](err)
	switch {
	case isReported && x.live == nil:
		// An SDK decodes a 200 as an answer, and an error then reads as an empty one.
		header := resp.Header.Clone()
		header.Set("Content-Type", "application/json")
		header.Del("Content-Length")
		return x.fail(newResponse(x.req, statusOf(reported.part), header, reported.part.Data), reported.part.Data) //nolint:bodyclose // The caller closes it.
	case err != nil:
		return err
	case x.live == nil && holdsToken(body):
		x.unstored = newResponse(x.req, resp.StatusCode, resp.Header, body) //nolint:bodyclose // The caller closes it.
		return errToken
	}
	x.fetched, x.rest = newRecord(resp, body), body[x.shown:]
	return nil
}

// fail leaves resp for the caller. Its error carries the wait that the server asks for to
// the limit, and the start of the body to a rerun.
func (x *exchange) fail(resp *http.Response, body []byte) error {
	x.unstored = resp
	if clean := redact.Text(string(body)); clean != string(body) { // A server may quote the URL. Every run must see the same.
		_ = resp.Body.Close() // Nothing more is read from it.
		body = []byte(clean)
		resp.Header.Del("Content-Length")
		x.unstored = newResponse(x.req, resp.StatusCode, resp.Header, body)
	}
	err := httpkey.Statuses{resp.StatusCode: semel.ClassDefinite}.Check(&http.Response{StatusCode: resp.StatusCode, Header: resp.Header})
	_, wait := semel.Classify(err)
	return semel.RetryAfter(wait, &failedResponse{Text: fmt.Sprintf("not stored: %s", err), Response: newRecord(resp, body)})
}

// show gives the caller more of a stream, and with the first of it the response.
func (x *exchange) show(resp *http.Response, abort func(), data []byte) {
	if x.live == nil {
		x.live = newLiveBody(abort, x.refuseLaterSteps)
		x.liveStored = journal.FromContext(x.req.Context()).NoteShown(x.req.Context(), x.live.awaitStored)
		early := *resp
		early.Header, early.Body = resp.Header.Clone(), x.live
		x.first <- reply{resp: &early}
	}
	x.live.write(data)
	x.shown += len(data)
}

// refuseLaterSteps keeps the run from acting on an answer that its rerun will not get.
func (x *exchange) refuseLaterSteps(cause error) error {
	const problem = "semel: refused, since this run left a streamed response early and it could not be stored; " +
		"read it to its end, or close it before its context is cancelled"
	// Only the text is kept, or a cancelled request would pass for a cancelled run.
	refusal := semel.Definite(fmt.Errorf("%s: %s", problem, cause.Error()))
	journal.FromContext(x.req.Context()).Close(refusal)
	return refusal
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
