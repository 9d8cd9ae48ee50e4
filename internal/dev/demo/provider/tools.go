package provider

import (
	"context"
	"net/http"
	"strconv"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/internal/kit/pace"
)

// ToolsPath is where the provider is an MCP server, which knows nothing of keys. A tool
// takes an Order, and answers with the payment's id as text. A plan may delay it, but must give it no mishap.
const ToolsPath = "/mcp"

func (s *Server) tools() http.Handler {
	server := mcp.NewServer(&mcp.Implementation{Name: "provider"}, nil)
	for _, name := range s.config.Tools {
		mcp.AddTool(server, &mcp.Tool{Name: name}, func(ctx context.Context, _ *mcp.CallToolRequest, order Order) (*mcp.CallToolResult, any, error) {
			_, fate, receipt := s.take(name, Request{Order: order})
			pace.Sleep(ctx, fate.Delay)
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: strconv.FormatInt(receipt.ID, 10)}}}, nil, nil
		})
	}
	return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true})
}
