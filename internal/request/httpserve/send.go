package httpserve

import (
	"io"
	"net/http"
	"time"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
	"github.com/semel/semel/internal/request/httpwait"
)

// maxDecodedReplay bounds the work of decoding a stored response. It is never
// in memory whole.
const maxDecodedReplay = 256 << 20

// The defaults that package httptasks shares with `semel serve`.
const (
	DefaultMaxWait    = time.Minute
	DefaultMaxReaders = 10_000
)

// HeaderReplayed marks a response that was stored.
const HeaderReplayed = "Idempotent-Replayed"

// ReplayStored is Replay for a response as the inbox keeps it.
func (x *Exchange) ReplayStored(encoded []byte) *request.Problem {
	stored := request.Decode(request.FormatHTTP, encoded)
	if stored == nil || stored.Status < http.StatusOK {
		return request.Unreadable()
	}
	return x.Replay(stored)
}

// Replay sends a stored response, in an encoding that this request can read.
func (x *Exchange) Replay(stored *request.Stored) *request.Problem {
	header := http.Header(stored.Header)
	header.Set(HeaderReplayed, "true")
	if !httpbody.MustDecode(stored.Trailer, x.r.Header, header) {
		return x.Respond(stored)
	}
	codings := httpbody.Codings(header)
	if !x.Send(cap(stored.Body) + httpbody.DecoderSize(codings)) {
		return request.Overloaded()
	}
	if httpbody.Decode(io.Discard, stored.Body, codings, maxDecodedReplay) != nil {
		return x.Respond(stored)
	}
	httpbody.DropCodings(header)
	out := x.begin(stored)
	defer out.Finish()
	_ = httpbody.Decode(out, stored.Body, codings, maxDecodedReplay) // A client that has gone can ask again.
	return nil
}

// Respond sends a response as it is.
func (x *Exchange) Respond(response *request.Stored) *request.Problem {
	if !x.Send(cap(response.Body)) {
		return request.Overloaded()
	}
	out := x.begin(response)
	defer out.Finish()
	_, _ = out.Write(response.Body) // A client that has gone can ask again.
	return nil
}

// begin writes a response's status, and its headers over those that outer
// middleware has set.
func (x *Exchange) begin(response *request.Stored) *httpwait.Writer {
	header := x.w.Header()
	for name, values := range response.Header {
		if name == "Set-Cookie" || name == "Vary" {
			values = append(header[name], values...)
		}
		header[name] = values
	}
	x.w.WriteHeader(response.Status)
	return httpwait.NewWriter(x.w, x.r, x.Patience)
}
