package gateway

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/mcpmeta"
	"github.com/semel/semel/internal/schema"
)

// problem is an error of the gateway's own. It is a tool's result and no error
// of the protocol, since only a result is shown to the model.
func problem(code request.Code, format string, args ...any) object {
	return response(textResult(redact.Text(fmt.Sprintf(format, args...))).
		with("isError", encode(true)).
		with("_meta", encode(object{mcpmeta.Problem: encode(code)})))
}

func textResult(text string) object {
	return object{"content": encode([]json.RawMessage{textBlock(text)})}
}

func textBlock(text string) json.RawMessage {
	return encode(object{"type": encode("text"), "text": encode(text)})
}

func invalid(err error) object {
	return problem(request.CodeBadRequest, "The call was not run, because %v. Correct it and call again.", err)
}

func misconfigured(err error) object {
	return problem(request.CodeNotSent, "The call was not run, because the gateway is configured wrongly: %v. Tell the user.", err)
}

const tooManyBytes = "the message was not passed on, because too many bytes are in flight; send it again shortly"

func notSent(err error) object {
	return problem(request.CodeNotSent, "The call was not run: %v. Nothing was changed, and it is safe to call again.", err)
}

func (g *gateway) unavailable(c *call, err error) object {
	g.Logger.Error("semel: a call was refused, because Postgres did not answer", "tool", c.tool, "error", err)
	return problem(request.CodeUnavailable, "This request was not sent to the tool, because the database that keeps calls from running "+
		"twice is unavailable. Wait a little, then call again with the same arguments.")
}

func (g *gateway) stoppedByLoss(c *call) object {
	g.Logger.Error("semel: a call was refused", "tool", c.tool, "error", journal.ErrCallsStopped)
	return problem(request.CodeUnavailable, "This request was not sent to the tool, because the database that keeps calls from running "+
		"twice has lost records. If you have sent it before, it may have run. No call is made until an operator has run `semel recover`.")
}

func streamBroke() object {
	return problem(request.CodeRunning, "The connection broke, and the call has gone on. Call again with the same arguments to get its answer.")
}

func stoppedWaiting() object {
	return problem(request.CodeRunning, "An equal call is still running. Call again with the same arguments.")
}

func keyOfAnother(c *call, r *record) object {
	return problem(request.CodeOtherCaller, "The call was not run: its idempotency key was used by a caller who looks different (%s). "+
		"If that was you, the call has been sent, and a new key would repeat it.", c.difference(r))
}

func answerOfAnother(c *call, r *record) object {
	return problem(request.CodeOtherCaller, "The call was not run: an equal call has run, and its answer is kept for a caller who looks different (%s). "+
		"If that was you, do not repeat it. Otherwise call again in at most %s.", c.difference(r), (replayFor - r.sinceChange).Round(time.Second))
}

func underAnotherName(r *record) object {
	return problem(request.CodeOtherName, "The call was not run: it was already sent with this idempotency key to the server %s, which may be this one at "+
		"another address. If it is, start the gateway with `--name %[1]s`. If not, give --name any other name.", r.Name)
}

// stillUnknown keeps what a server has said of a call from a caller who may not have made it.
func stillUnknown(c *call, r *record) object {
	if isOwn(r) {
		return outcomeUnknown(c, r.ID, r.Error)
	}
	return problem(request.CodeHeld, "The call was not run: it equals one whose outcome is unknown, from a caller who looks different (%s). "+
		"Do not work around this. A person can settle that call with `semel resolve %s --done` or `--absent`.", c.difference(r), r.ID)
}

// withMessage adds the words of a JSON-RPC error, which are shown but not stored.
func withMessage(cause string, failure object) string {
	if message := failure.text("message"); message != "" {
		return cause + ": " + text.Clip(message, 500)
	}
	return cause
}

func keyReused() object {
	return problem(request.CodeConflict, "The call was not run: its idempotency key was first used with another tool or different arguments. "+
		"Use a new key for a new operation.")
}

func outcomeUnknown(c *call, reference pg.ID, cause string) object {
	next := "Check with a tool that only reads, or ask the user."
	if c.rule.lookup != nil {
		next = "Call again later with the same arguments, and it will be looked up."
	}
	return problem(request.CodeHeld, "The outcome of this call is unknown: it may or may not have taken effect (%s). It is held, and will not be "+
		"sent again until that is settled. Do not work around this with other arguments or another tool. %s "+
		"A person can settle it with `semel resolve %s --done` or `--absent`.",
		cmp.Or(cause, "the gateway stopped while it ran"), next, reference)
}

func awaitsApproval(reference pg.ID) object {
	return problem(request.CodeHeld, "The call was not run: an equal one has already been made, and this repeat is held for a person. "+
		"If it is meant to happen twice, ask the user to run `semel approve %s`, then call again with the same arguments.", reference)
}

func wasRejected() object {
	return problem(request.CodeGivenUp, "The call was not run: an equal one has already been made, and a person has rejected the repeat. Do not call again.")
}

// stored is a response as the ledger keeps it.
func stored(reply object) []byte {
	var output []byte
	size := len(reply["result"]) + len(reply["error"])
	if size <= schema.MaxValue {
		output = encode(reply.without("id").with("jsonrpc", version))
		size = len(output)
	}
	if size > schema.MaxValue {
		return encode(problem(request.CodeResponseTooLarge, "The call has run, but its answer of %d bytes was too large to keep. Do not call again to get it.", size))
	}
	return output
}

const replayNotice = "This is a replay: an equal call had already run, and this is its answer. The tool was not run again."

// storedResponse reads the output of a record that is done. If the tool has an output
// schema, clients take a result without content that fits it only as an error. So
// what a person or a lookup gave may not be usable as a success.
func storedResponse(output []byte, outputSchema func() string) (_ object, usable bool) {
	if schema.IsErased(output) {
		return problem(request.CodeErased, "The call has already run, and its answer has since been erased. Do not call again to get it."), true
	}
	reply := parse(output)
	result := reply.child("result")
	if !reply.has("jsonrpc") || !reply.isResponse() {
		result = resolvedResult(output)
	} else if !bytes.Contains(result["content"][:min(len(result["content"]), 100)], []byte(foundByLookup)) {
		return reply, true
	}
	wanted := outputSchema()
	if mcpmeta.IsNull([]byte(wanted)) || mcpmeta.Fits([]byte(wanted), result["structuredContent"]) {
		return response(result), true
	}
	notice := textBlock("The call succeeded, so do not call again. This is marked as an error only because its structured result was lost.")
	return response(result.without("structuredContent").with("isError", encode(true)).
		with("content", encode(append([]json.RawMessage{notice}, member[[]json.RawMessage](result, "content")...)))), false
}

// replayed marks a stored response. Models do not see _meta, so a replay that
// the caller has not asked for is also announced in the text.
func replayed(reply object, announce bool) object {
	result := reply.child("result")
	if result == nil {
		if failure := reply.child("error"); announce && failure != nil {
			return reply.with("error", encode(failure.with("message", encode(failure.text("message")+" ("+replayNotice+")"))))
		}
		return reply
	}
	result = result.with("_meta", encode(result.child("_meta").with(mcpmeta.Replayed, encode(true))))
	if announce && !result.has("task") {
		result = result.with("content", encode(append(member[[]json.RawMessage](result, "content"), textBlock(replayNotice))))
	}
	return reply.with("result", encode(result))
}

// resolvedResult reads what a person gave on resolving a call as done: nothing,
// a tool's result, or any other JSON.
func resolvedResult(output json.RawMessage) object {
	given := parse(output)
	switch {
	case mcpmeta.IsNull(output):
		return textResult("The call took effect, as a person has confirmed. Its own answer was lost.")
	case member[[]object](given, "content") != nil:
		return given
	case given != nil:
		return textResult(string(output)).with("structuredContent", output)
	}
	return textResult(string(output))
}
