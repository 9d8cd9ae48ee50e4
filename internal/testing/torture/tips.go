package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/request/gateway"
	"github.com/semel/semel/internal/request/mcpmeta"
)

// A tip is a call of the provider's MCP tool, through the gateways in the workers. It
// is sent as a signup is. If a gateway dies in mid-call, the tip stays held.
var tips = &scenario{
	name: "tips", perShare: 2,
	newPlayer: func(r *rig) player { return &tipper{rig: r, client: r.clientOf(gatewayDoor)} },
}

const tipTool service = "tip"

func serveGateway(ctx context.Context, s workerSettings, cfg consumer.Config) error {
	upstream, err := gateway.ParseUpstream(s.Provider + provider.ToolsPath)
	if err != nil {
		return err
	}
	listener, err := gatewayDoor.open(s)
	if err != nil {
		return err
	}
	return gateway.ServeHTTP(ctx, gateway.Config{Pool: cfg.Pool, Lease: lease, Logger: cfg.Logger}, upstream, listener)
}

type tipper struct {
	*rig
	watched notebook[*watchedRequest]
	client  *http.Client
	told    notebook[exchange]
}

func (c *tipper) play(ctx context.Context, n int) error {
	watched := &watchedRequest{key: "tip-" + strconv.Itoa(n), began: time.Now()}
	c.watched.write(n, watched)
	told, err := converse(ctx, n, func(ctx context.Context, t task) (answer, error) {
		return watched.try(ctx, c.rig, func() (answer, error) { return c.call(ctx, watched.key, t) })
	})
	c.told.write(n, told)
	return err
}

func (c *tipper) call(ctx context.Context, key string, t task) (got answer, err error) {
	transport := &mcp.StreamableClientTransport{Endpoint: "http://localhost/", HTTPClient: c.client, MaxRetries: -1, DisableStandaloneSSE: true}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "torture"}, nil).Connect(ctx, transport, nil)
	if err != nil {
		return got, err
	}
	defer session.Close()
	tip := request{N: t.N}
	if t.Twist != "" { // The key is being reused for another request.
		tip.Cents++
	}
	result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: string(tipTool), Arguments: tip.order(), Meta: mcp.Meta{mcpmeta.Key: key}})
	if err != nil {
		return got, err
	}
	switch problem := result.Meta["semel/problem"]; problem {
	case "held":
		return answer{err: errHeld}, nil
	case "key_reused":
		return answer{err: semel.ErrConflict}, nil
	case nil:
	default:
		return got, fmt.Errorf("the gateway answered %s", problem)
	}
	// A replay has a note beside the tool's own text.
	for _, content := range result.Content {
		if text, ok := content.(*mcp.TextContent); ok {
			if id, err := strconv.ParseInt(text.Text, 10, 64); err == nil {
				return answer{value: id}, nil
			}
		}
	}
	return answer{err: errors.New("the result has no id")}, nil
}

func (c *tipper) judge(ctx context.Context, plays int, log providerLog, v *verdict) error {
	held := 0
	for n := range plays {
		given, told := log[tipTool][n], c.told.pages[n]
		switch {
		case len(given) > 1:
			v.violated(g4, "tip", n, "its tool was called %d times", len(given))
		case errors.Is(errors.Join(told.first.err, told.again.err), errHeld):
			held++
			if err := c.watched.pages[n].judge(ctx, c.rig, v); err != nil {
				return err
			}
		case len(given) == 0:
			v.violated(g2, "tip", n, "its tool was not called, and its caller was told %v", told.first)
		default:
			v.judgeExchange("tip", n, given[0].id, told)
		}
	}
	v.saw("MCP calls that were sent twice, and whose key was then reused", plays-held)
	v.excused("MCP calls that are held, since a fault hid their outcome", held)
	return nil
}
