//go:build !format1

package main

import (
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/mcptool"
)

// toolsDoor has mcptool call the provider once for each word of a list such as mail,mail.
func toolsDoor(pool *pgxpool.Pool) door {
	return func(ctx context.Context, list string) (string, error) {
		server := mcp.NewServer(&mcp.Implementation{Name: "provider"}, nil)
		mcp.AddTool(server, &mcp.Tool{Name: "do"}, func(_ context.Context, _ *mcp.CallToolRequest, in struct{ What string }) (*mcp.CallToolResult, any, error) {
			answer, err := ask(ctx, in.What, key(ctx))
			if err != nil {
				return nil, nil, &jsonrpc.Error{Code: -32001, Message: "timed out"}
			}
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: answer}}}, nil, nil
		})
		near, far := mcp.NewInMemoryTransports()
		_, err1 := server.Connect(context.Background(), far, nil)
		session, err2 := mcp.NewClient(&mcp.Implementation{Name: "app"}, nil).Connect(ctx, near, nil)
		ledger, err3 := effect.NewLedger(effect.Config{Pool: pool, Name: "agent"})
		if err := errors.Join(err1, err2, err3); err != nil {
			return "", err
		}
		defer session.Close()
		run := ledger.Context(ctx)
		tools, err := mcptool.Open(run, session, mcptool.Config{Name: "provider"})
		if err != nil {
			return "", err
		}
		var answers []string
		for what := range strings.SplitSeq(list, ",") {
			result, err := tools.Call(run, "do", json.RawMessage(`{"What":"`+what+`"}`))
			if err != nil {
				return "", err
			}
			answers = append(answers, result.Content[0].(*mcp.TextContent).Text)
		}
		return strings.Join(answers, " "), nil
	}
}
