package httpkey

import (
	"io"
	"net/http"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpbody"
	"github.com/semel/semel/internal/request/httpwait"
)

// maxDecodedReplay bounds the work of decoding a stored response. It is never
// in memory whole.
const maxDecodedReplay = 256 << 20

// replay sends a stored response, in an encoding that this request can read.
func replay(w http.ResponseWriter, r *http.Request, stored *request.Stored) {
	header := http.Header(stored.Header)
	header.Set(HeaderReplayed, "true")
	codings := httpbody.Codings(header)
	if !httpbody.MustDecode(stored.Trailer, r.Header, header) || httpbody.Decode(io.Discard, stored.Body, codings, maxDecodedReplay) != nil {
		send(w, r, stored)
		return
	}
	httpbody.DropCodings(header)
	out := begin(w, r, stored)
	defer out.Finish()
	_ = httpbody.Decode(out, stored.Body, codings, maxDecodedReplay) // A client that has gone can ask again.
}

func send(w http.ResponseWriter, r *http.Request, response *request.Stored) {
	out := begin(w, r, response)
	defer out.Finish()
	_, _ = out.Write(response.Body) // A client that has gone can ask again.
}

// begin writes a response's status, and its headers over those that outer
// middleware has set.
func begin(w http.ResponseWriter, r *http.Request, response *request.Stored) *httpwait.Writer {
	header := w.Header()
	for name, values := range response.Header {
		if name == "Set-Cookie" || name == "Vary" {
			values = append(header[name], values...)
		}
		header[name] = values
	}
	w.WriteHeader(response.Status)
	return httpwait.NewWriter(w, r, httpwait.Patience)
}
