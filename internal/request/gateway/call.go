package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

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
	// forward sends the client's call, and returns what the upstream says, which
	// must be released. Its error is definite if the tool cannot have run.
	forward(ctx context.Context, call []byte) (reply, error)
	// ask sends a request of the gateway's own, with the client's credentials.
	ask(ctx context.Context, method string, params object) (reply, error)
	// busy reports whether a request of the gateway's own might wait behind the client's.
	busy() bool
	// answer writes the reply, and reports whether the client was there to take it.
	answer(reply) bool
}

// reply is what answers a request.
type reply struct {
	// object is the JSON-RPC response. It is nil if the upstream gave none.
	object
	// raw, status and header are the reply as the upstream sent it. One of the gateway's own has none.
	raw    []byte
	status int
	header http.Header

	room *room
	turn *turn
}

func (r reply) release() {
	r.turn.leave()
	if r.room != nil {
		r.room.release()
	}
}

// call is one tools/call from a client.
type call struct {
	caller
	link
	raw             []byte
	message, params object
	tool            string
	rule            rule
	arrived         time.Time
	// turn is the call's place among its client's messages.
	turn *turn
	// client ends when the client no longer waits for the answer.
	client context.Context
	cancel context.CancelFunc

	// id is the request's row, and handle what a cancellation of it names.
	id, handle  pg.ID
	key         string
	fingerprint []byte
	// joined is the record that the request waits for, or has made.
	joined pg.ID

	cancelled, replied atomic.Bool
	ended              chan struct{}
}

// The labels from which a record's id is derived. They keep a key that a client
// sends apart from one that the gateway has made up.
const (
	labelGiven = "given"
	labelMade  = "made"
)

// newCall returns a call that a cancellation can find, until it is released.
func (g *gateway) newCall(client context.Context, from caller, message object, raw []byte) *call {
	params := message.child("params")
	tool := params.text("name")
	c := &call{
		caller: from, raw: raw, message: message, params: params, tool: tool, rule: g.Rules.of(tool), arrived: time.Now(),
		id: pg.NewToken(), handle: g.handle(from, message["id"]), ended: make(chan struct{}),
	}
	c.client, c.cancel = context.WithCancel(client)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.calls[c] = struct{}{}
	return c
}

func (g *gateway) handle(from caller, id json.RawMessage) pg.ID {
	return pg.HashID("semel/tool-handle/v2", g.Name, from.conversation(), idOf(id))
}

// abandon notes that the client will not take the call's answer.
func (c *call) abandon() {
	c.cancelled.Store(true)
	c.cancel()
}

// identify finds the call's key, and what it has in common with equal calls.
func (g *gateway) identify(c *call) (err error) {
	arguments := c.params["arguments"]
	switch {
	case len(arguments) > schema.MaxValue:
		return fmt.Errorf("its arguments are %d bytes, and the limit is %d", len(arguments), schema.MaxValue)
	case c.params.has("arguments") && arguments[0] != '{':
		return errors.New("its arguments are not a JSON object")
	}
	defer g.work(c)()
	if c.key, err = mcpmeta.KeyOf(c.params.child("_meta")); err != nil {
		return err
	}
	if c.rule.keyFrom != "" || c.rule.keyArgument != "" {
		members := split(arguments)
		if members == nil && c.params.has("arguments") {
			return fmt.Errorf("it has more than %d arguments", maxMembers)
		}
		if name := c.rule.keyFrom; name != "" && c.key == "" {
			c.key, err = mcpmeta.ReadKey(name, members[name])
		}
		if name := c.rule.keyArgument; name != "" {
			arguments = encode(members.without(name))
		}
	}
	c.fingerprint = mcpmeta.Fingerprint(c.tool, arguments, c.rule.arguments...)
	return err
}

func (g *gateway) likeness(scope string, c *call) pg.ID {
	return journal.LikenessID(g.Name, scope, []string{string(c.fingerprint)})
}

func (c *call) label() string { return text.Clip(text.Safe(c.tool), 200) }

// recordFor is the record under which a call is sent or held.
func (g *gateway) recordFor(c *call, d decision) *journal.Effect {
	key, label := c.key, labelGiven
	if key == "" {
		key, label = semel.NewKey(), labelMade
	}
	r := journal.Effect{ID: journal.EffectID(g.Name, c.scope, key, label), Name: g.Name, Scope: c.scope, Key: key}
	if d.action == hold {
		r.Resembles = d.record.ID
	} else if d.record != nil {
		r = d.record.Effect
	}
	r.Consumer, r.Label, r.Fingerprint = g.Name, c.label(), c.fingerprint
	r.Input = encode(struct {
		Tool      string          `json:"tool"`
		Arguments json.RawMessage `json:"arguments"`
	}{c.tool, c.params["arguments"]})
	return &r
}

func hadNoKey(r *record) bool { return r.ID == journal.EffectID(r.Name, r.Scope, r.Key, labelMade) }

// outgoing is the request for the upstream, with the reference as the tool's own key.
func (c *call) outgoing(reference pg.ID) []byte {
	if c.rule.keyArgument == "" {
		return c.raw
	}
	arguments := c.params.child("arguments").with(c.rule.keyArgument, encode(reference.String()))
	return encode(c.message.with("params", encode(c.params.with("arguments", encode(arguments)))))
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

// alongside puts the params of one of the gateway's own requests in the revision that the client speaks.
func (c *call) alongside(params object) object {
	if !c.sessionless() {
		return params
	}
	meta := c.params.child("_meta")
	maps.DeleteFunc(meta, func(name string, _ json.RawMessage) bool {
		return name != mcp.MetaKeyProtocolVersion && name != mcp.MetaKeyClientInfo && name != mcp.MetaKeyClientCapabilities
	})
	return params.with("_meta", encode(meta))
}

// query sends a request of the gateway's own, and returns its result.
func (c *call) query(ctx context.Context, method string, params object) (object, error) {
	got, err := c.ask(ctx, method, c.alongside(params))
	switch {
	case err != nil:
		return nil, err
	case got.object == nil:
		return nil, fmt.Errorf("the server answered HTTP %d", got.status)
	case got.has("error"):
		why := cmp.Or(strings.TrimSpace(got.child("error").text("message")), "no reason")
		return nil, fmt.Errorf("the server refused %s: %s", method, text.Clip(why, 200))
	}
	return got.child("result"), nil
}

// response makes one of the gateway's own responses that to this request.
func (c *call) response(response object) reply {
	if result := response.child("result"); c.sessionless() && result != nil && !result.has("resultType") {
		response = response.with("result", encode(result.with("resultType", encode("complete"))))
	}
	return reply{object: response.with("id", c.message["id"])}
}

// deliver gives the client a call's answer, and says whether it got there.
func (c *call) deliver(r reply) delivery {
	c.turn.leave()
	c.replied.Store(true)
	if c.answer(r) && !c.cancelled.Load() {
		return answered
	}
	return left
}

// tell gives the client a response that is no call's answer.
func (c *call) tell(response object) { c.deliver(c.response(response)) }

const ownPrefix = "semel-gateway-"

// ownID is an id for a request of the gateway's. It has the type of the client's,
// since some servers take only one, and an integer is far above those that clients count to.
func ownID(like json.RawMessage) json.RawMessage {
	if len(like) > 0 && like[0] == '"' {
		return encode(ownPrefix + semel.NewKey())
	}
	return encode(1<<30 + rand.Int32N(1<<30))
}
