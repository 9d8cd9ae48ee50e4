package proxy

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpserve"
	"github.com/semel/semel/internal/schema"
)

// The pause and the time for a late call to land are those of any effect.
const pauseAfter, settle = 5, time.Minute

// inLedger is the result of a key whose response is its call's output, which is
// so stored only once. A call is kept for as long as its key.
var inLedger = []byte{request.FormatInLedger}

var errOtherInput = errors.New("another request has made a call under this key")

// write is one request that may change something.
type write struct {
	*Proxy
	x *httpserve.Exchange
	r *http.Request

	id    semel.Identity
	body  []byte
	asker request.Asker
	// withCookie is how schema versions 1 and 2 knew a request by default.
	plain, withCookie fingerprints
	// first is the call that the request repeats, if one was found.
	first *call

	// These are set by the key's handler. response is the upstream's own, with its cookies.
	response *request.Stored
	problem  *request.Problem
}

func (w *write) serve() *request.Problem {
	if problem := w.read(); problem != nil {
		return problem
	}
	if problem := w.findFirst(); problem != nil {
		return problem
	}
	// A key from an earlier schema version may have outlived its call, so it is known by its bytes.
	key := request.Request{Route: "HTTP", Identity: w.id, Header: w.r.Header, Fingerprint: w.plain.content, Sent: w.plain.sent}
	if len(w.scopeHeaders()) == 0 {
		key.Sent = w.withCookie.sent
	}
	if c := w.first; c != nil {
		known := w.fingerprintsFor(c)
		key.Identity.Scope, key.Fingerprint, key.Sent = c.scope, known.content, known.sent
	}
	result, problem := w.server.Serve(request.WithClaimWait(w.r.Context(), w.cfg.Timeout), key, w.handle)
	switch {
	case problem != nil:
		return problem
	case result == nil && w.problem != nil:
		return w.problem
	case result == nil && w.response != nil:
		return w.x.Respond(w.response)
	case result == nil || bytes.Equal(result, inLedger):
		return w.replay()
	case w.first == nil:
		return request.Conflict() // The key has no call that says whose it is.
	}
	return w.x.ReplayStored(result)
}

// read finds out who asks, and for what.
func (w *write) read() (problem *request.Problem) {
	header := w.r.Header
	if !w.cfg.TrustScope {
		header = header.Clone()
		request.DropClaims(header)
	}
	w.id, problem = request.Incoming(header, w.cfg.TrustScope, func() (string, error) { return scopeBy(w.cfg.ScopeHeaders, w.r), nil })
	switch {
	case problem != nil:
		return problem
	case w.id.Key == "":
		return request.KeyMissing()
	}
	if problem := w.x.ReadBody(); problem != nil {
		return problem
	}
	problem = w.x.Examine(func(c httpserve.Content) {
		w.plain.content, w.plain.sent = c.Fingerprints(nil, nil)
		w.withCookie = w.plain
		if w.r.Header["Cookie"] != nil {
			w.withCookie.content, w.withCookie.sent = c.Fingerprints([]string{"cookie"}, nil)
		}
	})
	if problem != nil {
		return problem
	}
	// Each header is copied for the upstream, and has its hash in the call's input.
	if !w.x.Start(callMemory + 2*request.HeaderSize(w.r.Header) + 512*len(w.r.Header)) {
		return request.Overloaded()
	}
	w.body, w.asker = w.x.Sent, request.AskerOfRequest(w.r)
	return nil
}

func (w *write) fingerprintsFor(c *call) fingerprints {
	if !c.input.OfContent && w.withCookie.match(c.input) {
		return w.withCookie
	}
	return w.plain
}

// repeats reports whether the request has the content of the one that made c, or may have.
func (w *write) repeats(c *call) bool { return c.erased() || w.fingerprintsFor(c).match(c.input) }

// label tells hops apart, since the ledger is shared across them and each is a request of its own.
func (w *write) label() string {
	if w.id.Hop != "" {
		return "hop " + semel.DeriveKey(w.id.Hop)
	}
	return "request"
}

func (w *write) findCalls(ctx context.Context) ([]*call, *request.Problem) {
	bounded, cancel := context.WithTimeout(ctx, w.cfg.Timeout)
	defer cancel()
	calls, err := findCalls(bounded, w.server.DB(), w.cfg.Name, w.id.Key, w.label())
	if err != nil {
		return nil, w.unavailable(err)
	}
	return calls, nil
}

func (w *write) findFirst() *request.Problem {
	calls, problem := w.findCalls(w.r.Context())
	if problem == nil {
		w.first, problem = w.choose(calls)
	}
	return problem
}

func (w *write) unavailable(err error) *request.Problem {
	if w.r.Context().Err() == nil {
		w.cfg.Logger.Error("semel: read the ledger", "key", w.id.Key, "error", err)
	}
	return request.Unavailable(0)
}

// replay answers from the ledger.
func (w *write) replay() *request.Problem {
	// Until it is done, a call can fail and be followed by another caller's.
	if w.first == nil || w.first.state != journal.EffectDone {
		if problem := w.findFirst(); problem != nil {
			return problem
		}
	}
	switch {
	case w.first != nil && w.first.state == journal.EffectRejected:
		return request.GivenUp()
	case w.first == nil || w.first.state != journal.EffectDone:
		return request.Unreadable()
	}
	ctx, cancel := context.WithTimeout(w.r.Context(), w.cfg.Timeout)
	defer cancel()
	output, err := fetchOutput(ctx, w.server.DB(), w.first.id)
	switch {
	case err != nil:
		return w.unavailable(err)
	case schema.IsErased(output):
		return request.Erased()
	}
	var response *request.Stored
	const copies = 4 // The output, the decoder's buffer, a string and the body.
	if !w.x.Send(len(output)) || !w.x.Parse(ctx, copies*len(output), func() { response = readOutput(output) }) {
		return request.Overloaded()
	}
	return w.x.Replay(response)
}

// handle runs while the request has its key. If the call is unknown or paused, the server answers in its place.
func (w *write) handle(ctx context.Context) ([]byte, request.Verdict) {
	err := w.call(ctx)
	class, _ := semel.Classify(err)
	switch {
	case err == nil:
		return inLedger, request.Succeeded
	case errors.Is(err, errOtherInput):
		// It came in between. The key stays free for it.
		w.problem = cmp.Or(w.findFirst(), request.Unavailable(0))
	case errors.Is(err, journal.ErrRejected):
		return inLedger, request.Refused
	case errors.Is(err, semel.ErrErased):
		w.problem = request.Erased()
	case class != semel.ClassDefinite:
		w.problem = request.Unavailable(0)
		return nil, request.Retryable
	case w.problem == nil && w.response == nil:
		w.problem = w.notSent(ctx, err)
		return nil, request.Retryable
	}
	request.Forget(ctx)
	return nil, request.Retryable
}

// call has the ledger forward the request, unless that knows its outcome.
func (w *write) call(ctx context.Context) error {
	run, err := journal.Enter(ctx)
	if err != nil {
		return err
	}
	in, err := w.input()
	if err != nil {
		return err
	}
	return run.Do(ctx, journal.Request{
		Spec: journal.Spec{
			Name: w.cfg.Name, Fields: inputFields, Timeout: w.cfg.Timeout, Settle: settle, PauseAfter: pauseAfter,
			Call: func(ctx context.Context, record *journal.Effect) ([]byte, error) {
				if w.problem = w.lastCheck(ctx); w.problem != nil {
					return nil, semel.Definite(fmt.Errorf("not forwarded: %s", w.problem.Code))
				}
				return w.forward(ctx, record.ID.String())
			},
		},
		Label: w.label(), Input: in,
		Mismatch: func(*journal.Effect) error { return errOtherInput },
		Read:     func([]byte) error { return nil },
	})
}

func (w *write) input() ([]byte, error) {
	if w.first != nil && !w.first.erased() {
		return w.first.encoded, nil
	}
	in := input{Method: w.r.Method, Path: text.Clip(w.r.URL.EscapedPath(), 1000), Fingerprint: hex.EncodeToString(w.plain.content), OfContent: true}
	if w.unidentified() {
		in.Asker = w.asker
	}
	return json.Marshal(in)
}

// lastCheck comes after the intent is committed, so that of two proxies that share no record, one sees the other's.
func (w *write) lastCheck(ctx context.Context) *request.Problem {
	switch {
	case w.first != nil && w.first.scope != w.id.Scope:
		return request.Unavailable(0) // That call has just failed. A retry makes the next in the request's own scope.
	case !w.unnamed:
		return nil
	}
	calls, problem := w.findCalls(ctx)
	return cmp.Or(problem, w.refusalForOtherName(calls))
}
