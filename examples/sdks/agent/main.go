// Command agent is a support agent that refunds orders, and can be killed at any
// moment without refunding twice.
//
// It is an ordinary tool loop on OpenAI's SDK. Its tools come from an MCP server,
// and a large refund waits for a person. The model's server is a scripted
// stand-in, so no account is needed.
//
//	go run ./cmd/semel dev
//	go run -C examples/sdks ./agent -ticket t1
//	go run ./cmd/semel signal t1-desk approval '{"approved":true}'
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/effect/httpmemo"
	"github.com/semel/semel/examples/internal/app"
)

const (
	caseSubject = "tasks.support.case"
	tables      = `CREATE TABLE IF NOT EXISTS closed_cases (order_id text NOT NULL, summary text NOT NULL);`
)

func main() {
	ticket := flag.String("ticket", "", "the ticket's id; one that was used before is a duplicate (default: a new one)")
	lease := flag.Duration("lease", 30*time.Second, "how soon a dead copy's work is taken over")
	model := flag.String("model", "", "a real model's name, reached with OPENAI_API_KEY and OPENAI_BASE_URL (default: the stand-in)")
	app.Main(func(ctx context.Context) error { return run(ctx, cmp.Or(*ticket, semel.NewKey()[:6]), *model, *lease) })
}

func run(ctx context.Context, ticket, model string, lease time.Duration) error {
	servers, err := app.Connect(ctx, tables+shopTables)
	if err != nil {
		return err
	}
	defer servers.Close()

	// The transport is all that the SDK needs to know of Semel.
	memos := &httpmemo.Transport{Limit: effect.Limit{Name: "model", PerSecond: 20, Burst: 5}}
	options := []option.RequestOption{option.WithHTTPClient(&http.Client{Transport: memos})}
	if model == "" {
		script := httptest.NewServer(http.HandlerFunc(standIn))
		defer script.Close()
		model, options = "stand-in", append(options, option.WithBaseURL(script.URL), option.WithAPIKey("none"))
	}

	// The shop could be any MCP server, over any transport.
	shop, err := newShop(servers.Pool, lease)
	if err != nil {
		return err
	}
	ours, theirs := mcp.NewInMemoryTransports()
	if _, err := shop.Connect(context.WithoutCancel(ctx), theirs, nil); err != nil {
		return err
	}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "support", Version: "1"}, nil).Connect(context.WithoutCancel(ctx), ours, nil)
	if err != nil {
		return err
	}
	defer session.Close()

	w, err := consumer.New(consumer.Config{
		Pool: servers.Pool, JetStream: servers.JetStream, Stream: "TASKS", Name: "support", Lease: lease,
	})
	if err != nil {
		return err
	}
	consumer.HandleLong(w, caseSubject, agent{client: openai.NewClient(options...), model: model, shop: session}.handle)

	fmt.Printf("Opening ticket %s, with a double click. The model is %s. Ctrl-C stops.\n", ticket, model)
	for range 2 {
		for _, item := range []string{"lamp", "desk", "rug"} {
			// The key is made where the intent starts, and names it.
			c := Case{Customer: "customer@example.com", Order: ticket + "-" + item}
			if err := consumer.Submit(ctx, servers.JetStream, caseSubject, c.Order, c); err != nil {
				return err
			}
		}
	}
	return w.Run(ctx)
}
