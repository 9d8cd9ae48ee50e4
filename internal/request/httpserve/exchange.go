// Package httpserve is what the middleware and the proxy both do with a request
// that has a key: read it, fingerprint it and answer it, in bounded memory.
package httpserve

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpwait"
)

// drainFor is how long the rest of a refused body is read and dropped.
const drainFor = 5 * time.Second

// Exchange is one request and its answer.
type Exchange struct {
	*request.Allowance
	// Sent is the body as it was sent, once it has been read.
	Sent []byte
	// Patience is the time in which the client must take each piece of the response.
	Patience time.Duration

	server *request.Server
	w      http.ResponseWriter
	r      *http.Request
	// parsed is set if outer middleware has parsed the form, and left nothing to read.
	parsed bool
	// unread is set if the body was refused before its end.
	unread bool
}

// Serve calls answer, and sends the problem that it returns, if any.
func Serve(server *request.Server, w http.ResponseWriter, r *http.Request, answer func(*Exchange) *request.Problem) {
	x := &Exchange{Allowance: server.Allow(), Patience: httpwait.Patience, server: server, w: w, r: r}
	defer x.Release()
	problem := answer(x)
	if problem == nil {
		return
	}
	x.Sent = nil
	x.Release()
	server.Count(r.Context(), problem)
	if x.unread && r.ProtoMajor == 1 {
		x.refuseUnread(problem)
		return
	}
	problem.Write(w)
}

// refuseUnread answers at once, and then drops the rest of the body. Many clients
// read no answer until they have sent it all, and would see only a broken connection.
func (x *Exchange) refuseUnread(problem *request.Problem) {
	_, _, body := problem.HTTP()
	x.w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	x.w.Header().Set("Connection", "close") // Or net/http would read on before it answers.
	problem.Write(x.w)
	control := http.NewResponseController(x.w)
	if control.SetReadDeadline(time.Now().Add(drainFor)) == nil && control.Flush() == nil {
		_, _ = io.Copy(io.Discard, x.r.Body) // The connection is closed either way.
	}
}

// ReadBody sets Sent.
func (x *Exchange) ReadBody() *request.Problem {
	r, limit := x.r, x.server.MaxRequest
	before := stateOf(r.Body)
	var err error
	if r.Body != nil {
		err = httpwait.ReadWithin(x.w, r, x.server.Timeout, func() (err error) {
			x.Sent, err = x.Body.ReadAll(r.Body, r.ContentLength, limit)
			return err
		})
	}
	if outer, ok := errors.AsType[*http.MaxBytesError](err); ok {
		err, limit = request.ErrTooLarge, int(outer.Limit)
	}
	switch {
	case errors.Is(err, request.ErrTooLarge):
		x.unread = true
		return &request.Problem{Code: request.CodeRequestTooLarge, Detail: fmt.Sprintf("The body is over the limit of %d bytes.", limit)}
	case errors.Is(err, request.ErrNoRoom):
		x.unread = true
		return request.Overloaded()
	case err != nil && !wasClosed(err):
		return &request.Problem{Code: request.CodeBadRequest, Detail: "The body could not be read to its end."}
	}
	x.parsed = len(x.Sent) == 0 && (r.PostForm != nil || r.MultipartForm != nil)
	if x.parsed && formHasTheBody(r) || err == nil && !wasDrained(r, before, x.Sent) {
		return nil
	}
	x.server.Engine.Logger.ErrorContext(r.Context(), "semel: the request's body was read before it reached httpkey, so a repeat cannot be told "+
		"from another request; the middleware that reads it must put it back in r.Body", "method", r.Method, "route", r.Pattern)
	return &request.Problem{Code: request.CodeFailed, Detail: "The server has lost the request's body, and did not run it. The cause is in its log."}
}
