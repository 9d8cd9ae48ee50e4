package request

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// Code names a problem on the wire. Clients match it, so it never changes.
type Code string

// The problems. docs/http.md and docs/serve.md give the status of each.
const (
	CodeKeyMissing       Code = "key_missing"
	CodeKeyInvalid       Code = "key_invalid"
	CodeBadRequest       Code = "request_unreadable"
	CodeNoScope          Code = "caller_unknown"
	CodeRequestTooLarge  Code = "request_too_large"
	CodeRunning          Code = "running"
	CodeConflict         Code = "key_reused"
	CodeOtherCaller      Code = "caller_differs"
	CodeOtherName        Code = "name_differs"
	CodeGivenUp          Code = "given_up"
	CodeErased           Code = "erased"
	CodeHeld             Code = "held"
	CodeUnavailable      Code = "unavailable"
	CodeOverloaded       Code = "overloaded"
	CodeNotSent          Code = "not_sent"
	CodeFailed           Code = "failed"
	CodeResponseTooLarge Code = "response_too_large"
	CodeUnauthorized     Code = "unauthorized"
	CodeCrossOrigin      Code = "cross_origin"
	CodeSubjectForbidden Code = "subject_forbidden"
	CodeNoRoute          Code = "no_route"
	CodeNoStream         Code = "no_stream"
	CodeWrongMethod      Code = "wrong_method"
	CodeMailboxFull      Code = "mailbox_full"
)

// Problem is Semel's own answer to a request. It is shown to the caller, so it
// holds nothing of the server's errors.
type Problem struct {
	Code   Code
	Detail string
	// RetryAfter is set if the same request is worth sending again soon.
	RetryAfter time.Duration
}

// Unreadable is the problem of a stored response that cannot be decoded.
func Unreadable() *Problem {
	return &Problem{Code: CodeFailed, Detail: "The key is finished, but what was stored for it is not a response that this server can read."}
}

// ResponseTooLarge is the problem that is stored in place of such a response.
func ResponseTooLarge(limit int) *Problem {
	return &Problem{Code: CodeResponseTooLarge, Detail: fmt.Sprintf(
		"The response is over the limit of %d bytes, so the request's transaction was rolled back. It will not run again under this key.", limit)}
}

// problem answers for a task that has no response, and logs what the caller is
// not told.
func (s *Server) problem(ctx context.Context, id semel.Identity, t task.Result) *Problem {
	if t.Outcome == task.Failed && errors.Is(t.Err, journal.ErrOtherRequest) {
		return Conflict()
	}
	switch t.Outcome {
	case task.Busy:
		return &Problem{CodeRunning, "A request with this key is still running. Send the same request again for its response.", time.Second}
	case task.Conflict:
		return Conflict()
	case task.Duplicate:
		return GivenUp()
	}
	problem := failure(t)
	if ctx.Err() == nil {
		s.Engine.Logger.ErrorContext(ctx, "semel: request not finished",
			"key", id.Key, "scope", id.Scope, "code", string(problem.Code), "error", t.ErrorFor(id.Key))
	}
	return problem
}

// Unavailable is the problem of a request that is worth sending again after the
// wait, or after a second if that is longer.
func Unavailable(wait time.Duration) *Problem {
	return &Problem{CodeUnavailable, "The request cannot be finished now. Send it again with the same key.", max(wait, time.Second)}
}

// GivenUp is the problem of a key that was finished without being done.
func GivenUp() *Problem {
	return &Problem{Code: CodeGivenUp, Detail: "The operation with this key was given up, and has no response."}
}

// Erased is the problem of a key whose response an operator has erased.
func Erased() *Problem {
	return &Problem{Code: CodeErased, Detail: "The request with this key has been handled before, and its response has since been erased."}
}

// Conflict is the problem of a key that belongs to another request.
func Conflict() *Problem {
	return &Problem{Code: CodeConflict, Detail: "This key was first used for a different request. Use a new key for a new operation."}
}

func failure(t task.Result) *Problem {
	class, _ := semel.Classify(t.Err)
	park, decided := errors.AsType[*journal.Stop](t.Err)
	switch {
	case t.Outcome == task.Parked, class == semel.ClassUnknown, errors.Is(t.Err, journal.ErrUnreached), errors.Is(t.Err, task.ErrTxEnded),
		decided && (park.State == schema.Held || park.Reason == schema.ReasonEffectUnknown):
		held := &Problem{Code: CodeHeld, Detail: "The request may have had an effect, and is held until that is settled. " +
			"Ask again later with the same key; a new key could repeat it."}
		if decided && park.State == schema.Retrying {
			held.RetryAfter = max(park.Wait, time.Second) // It needs no person yet.
		}
		return held
	case t.Outcome == task.Unavailable, decided && park.State == schema.Retrying,
		pg.Outage(t.Err), pg.Collision(t.Err), pg.Code(t.Err) == pg.CodeLeaseLost:
		if decided {
			return Unavailable(park.Wait)
		}
		return Unavailable(0)
	}
	return &Problem{Code: CodeFailed, Detail: "The request failed. It may be sent again with the same key."}
}
