package proxy

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"unicode/utf8"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
	"github.com/semel/semel/internal/task"
)

// headerReference tells the upstream the ledger's reference, which an operator
// can then look for in its logs.
const headerReference = "Semel-Reference"

// input is what the ledger keeps of a request: enough to recognise it, and none
// of the headers, query or body, where credentials may be.
type input struct {
	Method      string `json:"method"`
	Path        string `json:"path"`
	Fingerprint string `json:"fingerprint"`
	// OfContent says that Fingerprint is that of the request's content. In a call from
	// schema version 1 or 2 it is that of the bytes, with Content beside it if that is another.
	OfContent bool   `json:"of_content,omitempty"`
	Content   string `json:"content,omitempty"`
}

// isEarlierFormOf reports whether in is how schema version 1 or 2 recorded the request of run.
func (in input) isEarlierFormOf(run *task.Run) bool {
	if in.OfContent || in.Fingerprint == "" {
		return false
	}
	stored := task.Stored{Fingerprint: fromHex(in.Fingerprint)}
	if in.Content != "" {
		stored.Content = fromHex(in.Content)
	}
	return !stored.Differs(run.Fingerprint) || stored.HasBytesOf(run.Sent)
}

// fromHex never returns nil, which would match any fingerprint.
func fromHex(s string) []byte {
	decoded, _ := hex.AppendDecode([]byte{}, []byte(s)) // What is damaged matches nothing.
	return decoded
}

// output is the upstream's response, in a form that an operator can write too.
type output struct {
	Status int         `json:"status"`
	Header http.Header `json:"header,omitempty"`
	Body   string      `json:"body,omitempty"`
	Base64 []byte      `json:"body_base64,omitempty"`
}

// RoundTrip sends a request that may change something through the ledger.
func (p *Proxy) RoundTrip(req *http.Request) (*http.Response, error) {
	if request.SafeMethod(req.Method) {
		return p.read(req)
	}
	var live *output // With its cookies, which the ledger does not get.
	forward := effect.Effect[input, json.RawMessage]{
		Name: p.cfg.Name, Timeout: p.cfg.Timeout, Fields: []string{"fingerprint"},
		Call: func(ctx context.Context, reference string, _ input) (_ json.RawMessage, err error) {
			out := req.Clone(ctx)
			out.Header.Set(headerReference, reference)
			if live, err = p.call(out); err != nil {
				return nil, err
			}
			return live.record(req)
		},
	}
	// The ledger is shared across hops, but each hop is a request of its own.
	run := task.RunFrom(req.Context())
	label := "request"
	if hop := run.Identity.Hop; hop != "" {
		label = "hop " + semel.DeriveKey(hop)
	}
	in := input{Method: req.Method, Path: text.Clip(req.URL.EscapedPath(), 1000), Fingerprint: hex.EncodeToString(run.Fingerprint), OfContent: true}
	recorded, err := forward.Do(req.Context(), label, in)
	if first, ok := recordedInput(err); ok && first.isEarlierFormOf(run) {
		recorded, err = forward.Do(req.Context(), label, first)
	}
	switch class, _ := semel.Classify(err); {
	case live != nil && err == nil:
		return live.response(req), nil
	case live != nil && class == semel.ClassDefinite:
		// The upstream's refusal is passed on, and is no answer to keep.
		request.Forget(req.Context())
		return live.response(req), nil
	case err != nil:
		return nil, err
	}
	return readOutput(recorded).readableBy(req, p.cfg.MaxResponseBytes).response(req), nil
}

// recordedInput returns the input that the ledger has in place of the one that it was given.
func recordedInput(err error) (in input, ok bool) {
	other, ok := errors.AsType[*effect.InputError](err)
	if !ok || json.Unmarshal(other.Input, &in) != nil {
		return input{}, false
	}
	return in, true
}

// readableBy decodes a response that was compressed for an earlier request, if
// it then still fits the limit.
func (o *output) readableBy(req *http.Request, limit int) *output {
	if !httpbody.MustDecode(o.Header, req.Header, o.Header) {
		return o
	}
	codings := httpbody.Codings(o.Header)
	var plain bytes.Buffer
	if httpbody.Decode(&plain, append([]byte(o.Body), o.Base64...), codings, int64(limit-request.HeaderSize(o.Header))) != nil {
		return o
	}
	httpbody.DropCodings(o.Header)
	return &output{Status: o.Status, Header: o.Header, Base64: plain.Bytes()}
}

// call returns the upstream's response, with a definite error if it is a refusal.
func (p *Proxy) call(req *http.Request) (*output, error) {
	resp, err := p.writes.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	answered := fmt.Errorf("the upstream answered %d", resp.StatusCode)
	refused := request.TryAgain(resp.StatusCode) || slices.Contains(p.cfg.Refusals, resp.StatusCode)
	if !refused && (resp.StatusCode < 200 || resp.StatusCode >= 500) {
		return nil, semel.Unknown(answered)
	}
	out, room := &output{Status: resp.StatusCode, Header: resp.Header}, p.cfg.MaxResponseBytes
	request.DropHopByHop(out.Header)
	room -= request.HeaderSize(out.Header)
	out.Base64, err = io.ReadAll(io.LimitReader(resp.Body, int64(room)+1))
	switch {
	case refused && (err != nil || len(out.Base64) > room):
		return &output{Status: resp.StatusCode}, semel.Definite(answered)
	case refused:
		return out, semel.Definite(answered)
	case err != nil:
		return nil, semel.Unknown(fmt.Errorf("%w, and then its body broke off: %w", answered, err))
	case len(out.Base64) > room:
		out.Status, out.Header, out.Base64 = (&request.Problem{Code: request.CodeResponseTooLarge, Detail: fmt.Sprintf(
			"The upstream answered %d, with a response over the limit of %d bytes. The request will not be sent again under this key.",
			resp.StatusCode, p.cfg.MaxResponseBytes)}).HTTP()
	}
	return out, nil
}

// record returns o, the response to req, for the ledger.
func (o output) record(req *http.Request) (json.RawMessage, error) {
	o.Header = o.Header.Clone()
	o.Header.Del("Set-Cookie")
	httpbody.Mark(o.Header, req.Header, o.Header) // In the header, since readOutput refuses a member that it does not know.
	// Escapes can make text six times as long, so a large body stays in base64.
	if len(o.Base64) <= 64<<10 && utf8.Valid(o.Base64) {
		o.Body, o.Base64 = string(o.Base64), nil
	}
	return json.Marshal(o)
}

// readOutput reads what record wrote, or what an operator gave on resolving a
// call as done: nothing, a response in the same form, or any JSON for a body.
func readOutput(recorded json.RawMessage) *output {
	if len(recorded) == 0 || string(bytes.TrimSpace(recorded)) == "null" {
		return &output{Status: http.StatusNoContent}
	}
	var out output
	decoder := json.NewDecoder(bytes.NewReader(recorded))
	if decoder.DisallowUnknownFields(); decoder.Decode(&out) == nil && out.Status >= 200 && out.Status <= 599 {
		return &out
	}
	return &output{Status: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}, Base64: recorded}
}

func (o *output) response(req *http.Request) *http.Response {
	body := append([]byte(o.Body), o.Base64...)
	header := http.Header{}
	maps.Copy(header, o.Header)
	return &http.Response{
		Request: req, StatusCode: o.Status, Header: header, ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
	}
}
