package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"slices"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
)

// headerReference tells the upstream the ledger's reference, which an operator
// can then look for in its logs.
const headerReference = "Semel-Reference"

// forward sends the request, and returns the call's output. It sets w.response
// if the upstream has answered or refused.
func (w *write) forward(ctx context.Context, reference string) ([]byte, error) {
	// The time for which the response waits for memory is not the upstream's, so the deadline can move.
	deadline, _ := ctx.Deadline()
	sending, abort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abort(nil)
	if err := ctx.Err(); err != nil {
		return nil, semel.Definite(err)
	}
	overdue := time.AfterFunc(time.Until(deadline), func() { abort(context.DeadlineExceeded) })
	defer overdue.Stop()
	resp, err := w.writes.RoundTrip(w.outgoing(sending, reference))
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()

	answered, outcome := fmt.Errorf("the upstream answered %d", resp.StatusCode), request.OutcomeOfStatus(resp.StatusCode)
	refused := outcome == request.NotRun || slices.Contains(w.cfg.Refusals, resp.StatusCode)
	if !refused && outcome == request.Unknown {
		return nil, semel.Unknown(answered)
	}
	request.DropHopByHop(resp.Header)
	response := &request.Stored{Status: resp.StatusCode, Header: resp.Header}
	response.Body, err = request.ReadAll(resp.Body, resp.ContentLength, w.cfg.MaxResponseBytes-request.HeaderSize(resp.Header), func(size int) bool {
		overdue.Stop()
		left := time.Until(deadline)
		fits := w.x.Grow(sending, size)
		deadline = time.Now().Add(left)
		overdue.Reset(left)
		return fits
	})
	switch {
	case refused && err != nil:
		w.response = &request.Stored{Status: resp.StatusCode}
		return nil, semel.Definite(answered)
	case refused:
		w.response = response
		return nil, semel.Definite(answered)
	case errors.Is(err, request.ErrTooLarge):
		response.Status, response.Header, response.Body = (&request.Problem{Code: request.CodeResponseTooLarge, Detail: fmt.Sprintf(
			"The upstream answered %d, with a response over the limit of %d bytes. The request will not be sent again under this key.",
			resp.StatusCode, w.cfg.MaxResponseBytes)}).HTTP()
	case err != nil:
		return nil, semel.Unknown(fmt.Errorf("%w, and its body could not be read: %w", answered, err))
	}
	w.response = response
	return encodeOutput(response, w.r.Header)
}

// outgoing is the request as a reverse proxy passes it on.
func (w *write) outgoing(ctx context.Context, reference string) *http.Request {
	out := w.r.Clone(ctx)
	out.RequestURI, out.Close, out.TransferEncoding, out.Trailer = "", false, nil, nil
	out.Body, out.ContentLength = nil, int64(len(w.body))
	if len(w.body) > 0 {
		out.Body = io.NopCloser(bytes.NewReader(w.body))
	}
	request.DropHopByHop(out.Header)
	out.Header.Del("Forwarded")
	out.Header.Del("X-Forwarded-For")
	if out.Header["User-Agent"] == nil {
		out.Header.Set("User-Agent", "") // Or Go would send its own.
	}
	w.rewrite(&httputil.ProxyRequest{In: w.r, Out: out})
	out.Header.Set(headerReference, reference)
	return out
}
