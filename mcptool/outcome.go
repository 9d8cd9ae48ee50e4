package mcptool

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/internal/request"
)

// exchange is what was seen of a call's HTTP requests. The SDK keeps their
// responses to itself, and when one call breaks a session it gives that
// call's error to all that are in flight. So the error alone proves nothing.
type exchange struct {
	// A request is begun, then connected, and drained once its response has been read to the end.
	begun, connected, drained atomic.Int32
}

func (x *exchange) watch(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn:     func(string) { x.begun.Add(1) },
		GotConn:     func(httptrace.GotConnInfo) { x.connected.Add(1) },
		PutIdleConn: func(error) { x.drained.Add(1) },
	})
}

// judge says what a call's error proves. refusal is the server's own error, if it gave one.
func (x *exchange) judge(ctx context.Context, session *mcp.ClientSession, err error) (_ request.Outcome, refusal *jsonrpc.Error) {
	// The SDK wraps a response's error once, and those of a transport more often.
	if refusal, ok := errors.Unwrap(err).(*jsonrpc.Error); ok { //nolint:errorlint // The depth is what counts.
		return request.ToolReply{Responded: true, Code: refusal.Code}.Outcome(), refusal
	}
	switch {
	case ctx.Err() == nil && x.begun.Load() > 0 && x.connected.Load() == 0 && isDialing(err):
		return request.NotRun, nil
	case errors.Is(err, mcp.ErrConnectionClosed) && x.begun.Load() == 0 && hasEnded(ctx, session):
		return request.NotRun, nil // A call that was in flight at the end gets the cause of that instead.
	}
	reply := request.ToolReply{Status: statusOf(err)}
	if reply.Status == 0 || x.connected.Load() != 1 || x.drained.Load() == 0 && hasEnded(ctx, session) {
		return request.Unknown, nil
	}
	// The SDK does not say whether an error in the body had the call's id. A missing
	// session is the one refusal to which servers give the code of a lost request.
	refusal, _ = errors.AsType[*jsonrpc.Error](err)
	if refusal != nil && refusal.Code != codeRejected && !strings.Contains(strings.ToLower(refusal.Message), "session") {
		reply.Responded, reply.Code = true, refusal.Code
		return reply.Outcome(), refusal
	}
	return reply.Outcome(), nil
}

// codeRejected is that of the error in which the SDK wraps its transport's.
const codeRejected = -32005

// isDialing tells the error of an HTTP client from that of another call's response.
func isDialing(err error) bool {
	_, ok := errors.AsType[*url.Error](err)
	return ok
}

// statusOf reads the HTTP status, which the SDK gives only in words, at the end of its error.
func statusOf(err error) int {
	if errors.Is(err, mcp.ErrSessionMissing) {
		return http.StatusNotFound
	}
	for status := 300; status < 600; status++ {
		if words := http.StatusText(status); words != "" && strings.HasSuffix(err.Error(), ": "+words) {
			return status
		}
	}
	return 0
}

// hasEnded asks with a request, which the SDK turns away at once if the session is over.
func hasEnded(ctx context.Context, session *mcp.ClientSession) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	return errors.Is(session.Ping(ctx, nil), mcp.ErrConnectionClosed)
}
