package gateway

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/mcpmeta"
	"github.com/semel/semel/internal/schema"
)

// problem is an error of the gateway's own. It is a tool's result and no error
// of the protocol, since only a result is shown to the model.
func problem(code request.Code, format string, args ...any) object {
	return response(textResult(fmt.Sprintf(format, args...)).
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

func tooBusy() object {
	return problem(request.CodeUnavailable, "The call was not run, because %d others are in progress. Call again shortly.", maxCalls)
}

func notSent(err error) object {
	return problem(request.CodeNotSent, "The call was not run: %v. Nothing was changed, and it is safe to call again.", err)
}

func (g *gateway) unavailable(c *call, err error) object {
	g.Logger.Error("semel: a call was refused, because Postgres did not answer", "tool", c.tool, "error", err)
	return problem(request.CodeUnavailable, "This request was not sent to the tool, because the database that keeps calls from running "+
		"twice is unavailable. Wait a little, then call again with the same arguments.")
}

func streamBroke() object {
	return problem(request.CodeRunning, "The connection broke, and the call has gone on. Call again with the same arguments to get its answer.")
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

func awaitsApproval(r *journal.Effect) object {
	return problem(request.CodeHeld, "The call was not run: an equal one has already been made, and this repeat is held for a person. "+
		"If it is meant to happen twice, ask the user to run `semel approve %s`, then call again with the same arguments.", r.ID)
}

func wasRejected() object {
	return problem(request.CodeGivenUp, "The call was not run: an equal one has already been made, and a person has rejected the repeat. Do not call again.")
}

// stored is a response as the ledger keeps it.
func stored(reply object) []byte {
	output := encode(reply.without("id").with("jsonrpc", version))
	if len(output) > schema.MaxValue {
		return encode(problem(request.CodeResponseTooLarge, "The call has run, but its answer of %d bytes was too large to keep. Do not call again to get it.", len(output)))
	}
	return output
}

const replayNotice = "This is a replay: an equal call had already run, and this is its answer. The tool was not run again."

// replayed is the response of a record that is done. Models do not see _meta,
// so a replay that the caller has not asked for is also announced in the text.
func replayed(r *journal.Effect, announce bool) object {
	if schema.IsErased(r.Output) {
		return problem(request.CodeErased, "The call has already run, and its answer has since been erased. Do not call again to get it.")
	}
	reply := parse(r.Output)
	if !reply.has("jsonrpc") || !reply.isResponse() {
		reply = response(resolvedResult(r.Output))
	}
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
