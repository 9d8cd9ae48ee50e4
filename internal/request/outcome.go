package request

import (
	"fmt"
	"net/http"
)

// Outcome is what an upstream's answer proves about the call that it was sent.
type Outcome int

const (
	// Unknown is a call that may have run. It is not sent again until that is settled.
	Unknown Outcome = iota
	// NotRun is a call that was turned away before it did anything, and may be sent again.
	NotRun
	// Done is a call that has its answer, good or bad, to be stored and replayed.
	Done
)

// Statuses that nginx and Amazon's load balancer give a request which they stopped waiting for.
const statusClientClosed, statusBalancerClosed = 499, 460

// OutcomeOfStatus judges the response of an HTTP service.
func OutcomeOfStatus(status int) Outcome {
	switch status {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusProxyAuthRequired, http.StatusRequestTimeout,
		http.StatusMisdirectedRequest, http.StatusTooEarly, http.StatusTooManyRequests:
		return NotRun // HTTP defines each as a request that was not taken up, and may be repeated.
	case http.StatusFailedDependency, statusClientClosed, statusBalancerClosed:
		return Unknown // Like a 5xx, these speak of something behind the one who answers.
	}
	if status < 200 || status >= 500 {
		return Unknown
	}
	return Done
}

// The codes of JSON-RPC errors that prove something else than an answer.
const (
	rpcParse              = -32700
	rpcInvalidRequest     = -32600
	rpcMethodNotFound     = -32601
	rpcHeaderMismatch     = -32020
	rpcUnsupportedVersion = -32022
	rpcElicitationNeeded  = -32042

	// The SDKs' clients give these to a request that they lost, and a bridge passes them on.
	rpcConnectionClosed = -32000
	rpcTimeout          = -32001
	rpcClientClosing    = -32003
	rpcServerClosing    = -32004
	rpcRejected         = -32005
	rpcCancelled        = -32800
)

// ToolReply is what an MCP server has answered to a call of a tool.
type ToolReply struct {
	// Status is the HTTP status, or zero on another transport.
	Status int
	// Responded is set if there is a JSON-RPC response with the call's id. The other fields describe that.
	Responded bool
	// Code is the code of its error, if it has one.
	Code int64
	// NeedsInput is set if its result asks for the call to be sent again, with more input.
	NeedsInput bool
	// Problem is set if its result is from Semel's middleware or gateway, and not from the tool.
	Problem Code
	// RefusesAll, if set, reports whether the server gives the same error to a request that runs no tool.
	RefusesAll func() bool
}

// Outcome judges the reply. The official SDKs send whatever JSON-RPC error a tool returns,
// which may be one that it got from another server after its own write. So no
// code proves by itself that the server refused the call.
func (r ToolReply) Outcome() Outcome {
	byStatus := OutcomeOfStatus(r.Status)
	switch {
	case byStatus == NotRun:
		return NotRun
	case !r.Responded && refusedByTransport(r.Status):
		return NotRun
	case !r.Responded, r.Status != 0 && byStatus == Unknown:
		return Unknown
	case r.NeedsInput, r.Code == rpcElicitationNeeded:
		return NotRun // The protocol has the client repeat the call.
	case r.Code == rpcHeaderMismatch && r.Status == http.StatusBadRequest:
		return NotRun // From a tool, it would have the status 200.
	}
	switch r.Code {
	case rpcUnsupportedVersion:
		return r.unlessRefusesAll(true)
	case rpcParse, rpcInvalidRequest, rpcHeaderMismatch, rpcConnectionClosed, rpcTimeout:
		// Servers also give these, with a transport's status, to a session that they do not know.
		return r.unlessRefusesAll(refusedByTransport(r.Status))
	}
	if r.Code == rpcMethodNotFound || LostRequest(r.Code) {
		return Unknown
	}
	switch r.Problem {
	case CodeNoScope, CodeNotSent, CodeOverloaded, CodeOtherCaller, CodeOtherName:
		return NotRun
	case CodeHeld, CodeRunning, CodeUnavailable, CodeFailed:
		return Unknown
	}
	return Done
}

// LostRequest reports whether a JSON-RPC error says that the one who gives it got no answer from further on.
func LostRequest(code int64) bool {
	switch code {
	case rpcConnectionClosed, rpcTimeout, rpcClientClosing, rpcServerClosing, rpcRejected, rpcCancelled,
		http.StatusRequestTimeout, http.StatusBadGateway, http.StatusGatewayTimeout: // Some use a status for a code.
		return true
	}
	return false
}

func (r ToolReply) unlessRefusesAll(plausible bool) Outcome {
	if plausible && r.RefusesAll != nil && r.RefusesAll() {
		return NotRun
	}
	return Unknown
}

// String says what the server has answered, in none of its own words.
func (r ToolReply) String() string {
	switch {
	case r.NeedsInput:
		return "the tool asked for more input"
	case r.Problem != "":
		return fmt.Sprintf("the server's guard answered %.40q", r.Problem)
	case r.Code != 0:
		return fmt.Sprintf("the server answered with the error %d", r.Code)
	}
	return fmt.Sprintf("the server answered HTTP %d with no result", r.Status)
}

// refusedByTransport reports whether MCP's HTTP transport, or a server in front of
// it, gives the status to a message before it looks for the tool.
func refusedByTransport(status int) bool {
	switch status {
	case http.StatusTemporaryRedirect, http.StatusPermanentRedirect, http.StatusBadRequest, http.StatusNotFound,
		http.StatusMethodNotAllowed, http.StatusNotAcceptable, http.StatusLengthRequired, http.StatusRequestEntityTooLarge,
		http.StatusRequestURITooLong, http.StatusUnsupportedMediaType, http.StatusRequestHeaderFieldsTooLarge:
		return true
	}
	return false
}
