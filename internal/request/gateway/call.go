package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/request/mcpmeta"
	"github.com/semel/semel/internal/schema"
)

// link is a transport's part in one request.
type link interface {
	// forward sends the client's call, and returns the upstream's response. Its
	// error is definite if the tool cannot have run.
	forward(ctx context.Context, request object) (object, error)
	// ask sends a request of the gateway's own, with the client's credentials.
	ask(ctx context.Context, method string, params object) (object, error)
	// answer writes the response, and reports whether the client was there to take it.
	answer(response object) bool
}

// origin is whom a message came from.
type origin struct{ scope, session string }

// call is one tools/call from a client.
type call struct {
	origin
	link
	message, params object
	tool            string
	rule            rule

	request     ToolRequest
	key         string
	fingerprint []byte
	likeness    pg.ID
	// joined is the record that the request waits for, or has made.
	joined pg.ID

	cancelled, replied atomic.Bool
	ended              chan struct{}
}

// input is what the ledger keeps of a call.
type input struct {
	Tool      string          `json:"tool"`
	Arguments json.RawMessage `json:"arguments"`
}

// The labels from which a record's id is derived. They keep a key that a client
// sends apart from one that the gateway has made up.
const (
	labelGiven = "given"
	labelMade  = "made"
)

func (g *gateway) newCall(from origin, message object, via link) *call {
	params := message.child("params")
	tool := params.text("name")
	return &call{
		origin: from, link: via, message: message, params: params, tool: tool, rule: g.Rules.of(tool), ended: make(chan struct{}),
		request: ToolRequest{ID: pg.NewToken(), Caller: toolCallerID(g.name, from.scope), Handle: g.handle(from, message["id"])},
	}
}

func (g *gateway) handle(from origin, id json.RawMessage) pg.ID {
	return toolHandle(toolCallerID(g.name, from.scope), from.session, idOf(id))
}

// identify finds the call's key, and what it has in common with equal calls.
func (g *gateway) identify(c *call) (err error) {
	arguments := c.params["arguments"]
	members := parse(arguments)
	switch {
	case len(arguments) > schema.MaxValue:
		return fmt.Errorf("its arguments are %d bytes, and the limit is %d", len(arguments), schema.MaxValue)
	case members == nil && c.params.has("arguments"):
		return errors.New("its arguments are not a JSON object")
	}
	if c.key, err = mcpmeta.KeyOf(c.params.child("_meta")); err != nil {
		return err
	}
	if name := c.rule.keyFrom; name != "" && c.key == "" {
		if c.key, err = mcpmeta.ReadKey(name, members[name]); err != nil {
			return err
		}
	}
	if name := c.rule.keyArgument; name != "" {
		arguments = encode(members.without(name))
	}
	c.fingerprint = mcpmeta.Fingerprint(c.tool, arguments, c.rule.arguments...)
	c.likeness = journal.LikenessID(g.name, c.scope, []string{string(c.fingerprint)})
	return nil
}

// newRecord is the call as the ledger would first get it.
func (g *gateway) newRecord(c *call) *journal.Effect {
	key, label := c.key, labelGiven
	if key == "" {
		key, label = semel.NewKey(), labelMade
	}
	return &journal.Effect{
		ID: journal.EffectID(g.name, c.scope, key, label), Name: g.name, Consumer: g.name, Scope: c.scope, Key: key,
		Label: text.Clip(text.Safe(c.tool), 200), Fingerprint: c.fingerprint, Input: encode(input{c.tool, c.params["arguments"]}),
	}
}

func hadNoKey(r *journal.Effect) bool {
	return r.ID == journal.EffectID(r.Name, r.Scope, r.Key, labelMade)
}

// outgoing is the request for the upstream, with the reference as the tool's own key.
func (c *call) outgoing(reference pg.ID) object {
	if c.rule.keyArgument == "" {
		return c.message
	}
	arguments := c.params.child("arguments").with(c.rule.keyArgument, encode(reference.String()))
	return c.message.with("params", encode(c.params.with("arguments", encode(arguments))))
}

// forwardsKey reports whether the upstream gets the call's key as one. It does
// not if the key is from an argument.
func (c *call) forwardsKey() bool {
	key, _ := mcpmeta.KeyOf(c.params.child("_meta")) // identify has checked it.
	return key != ""
}

// sessionless reports whether the call is of revision 2026-07-28 or later, in
// which each request says what it speaks.
func (c *call) sessionless() bool { return c.params.child("_meta").has(mcp.MetaKeyProtocolVersion) }

// askAlongside sends a request of the gateway's own in the revision that the
// client speaks, and returns its result.
func (c *call) askAlongside(ctx context.Context, method string, params object) (object, error) {
	if c.sessionless() {
		meta := object{}
		for name, value := range c.params.child("_meta") {
			if name == mcp.MetaKeyProtocolVersion || name == mcp.MetaKeyClientInfo || name == mcp.MetaKeyClientCapabilities {
				meta[name] = value
			}
		}
		params = params.with("_meta", encode(meta))
	}
	reply, err := c.ask(ctx, method, params)
	if err == nil && reply.has("error") {
		why := cmp.Or(strings.TrimSpace(reply.child("error").text("message")), "no reason")
		err = fmt.Errorf("the server refused %s: %s", method, text.Clip(why, 200))
	}
	return reply.child("result"), err
}

const ownPrefix = "semel-gateway-"

// ownID is an id that no client's request has.
func ownID() json.RawMessage { return encode(ownPrefix + semel.NewKey()) }
