package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/mcptool"
)

// The tables have no unique constraint, so that a duplicate would show.
const shopTables = `
CREATE TABLE IF NOT EXISTS refunds (id text NOT NULL DEFAULT 're_' || gen_random_uuid(), order_id text NOT NULL, cents bigint NOT NULL, reason text NOT NULL);
CREATE TABLE IF NOT EXISTS emails (recipient text NOT NULL, order_id text NOT NULL, body text NOT NULL);`

var prices = map[string]int64{"lamp": 4900, "desk": 21900, "rug": 8900}

// Order is what the shop knows of an order. Its id ends with the item's name.
type Order struct {
	Order string `json:"order"`
	Cents int64  `json:"cents,omitempty"`
}

// Refund is the input of the tool refund.
type Refund struct {
	Order  string `json:"order"`
	Cents  int64  `json:"cents"`
	Reason string `json:"reason"`
}

// Email is the input of the tool email.
type Email struct {
	To    string `json:"to"`
	Order string `json:"order"`
	Body  string `json:"body"`
}

// Receipt is the output of the tools that write.
type Receipt struct {
	Status string `json:"status"`
}

// newShop returns an MCP server whose tools run once for each key.
func newShop(pool *pgxpool.Pool, lease time.Duration) (*mcp.Server, error) {
	once, err := mcptool.Middleware(mcptool.ServerConfig{
		Pool: pool, Name: "shop", Lease: lease, ReadOnly: []string{"find_order"},
		Scope: func(context.Context, *mcp.CallToolRequest) (string, error) { return "", nil },
	})
	if err != nil {
		return nil, err
	}
	server := mcp.NewServer(&mcp.Implementation{Name: "shop", Version: "1"}, nil)
	server.AddReceivingMiddleware(once)
	mcp.AddTool(server, &mcp.Tool{Name: "find_order", Description: "Look an order up.", Annotations: &mcp.ToolAnnotations{ReadOnlyHint: true}}, findOrder)
	mcp.AddTool(server, &mcp.Tool{Name: "refund", Description: "Pay money back for an order."}, refund)
	mcp.AddTool(server, &mcp.Tool{Name: "email", Description: "Send a customer an email."}, email)
	return server, nil
}

func findOrder(_ context.Context, _ *mcp.CallToolRequest, o Order) (*mcp.CallToolResult, Order, error) {
	o.Cents = prices[o.Order[strings.LastIndex(o.Order, "-")+1:]]
	if o.Cents == 0 {
		return nil, o, fmt.Errorf("there is no order %q", o.Order)
	}
	return nil, o, nil
}

func refund(ctx context.Context, _ *mcp.CallToolRequest, r Refund) (*mcp.CallToolResult, Receipt, error) {
	var id string
	tx, err := mcptool.Tx(ctx)
	if err == nil {
		err = tx.QueryRow(ctx, `INSERT INTO refunds (order_id, cents, reason) VALUES ($1, $2, $3) RETURNING id`, r.Order, r.Cents, r.Reason).Scan(&id)
	}
	return nil, Receipt{"refunded as " + id}, err
}

func email(ctx context.Context, _ *mcp.CallToolRequest, e Email) (*mcp.CallToolResult, Receipt, error) {
	tx, err := mcptool.Tx(ctx)
	if err == nil {
		_, err = tx.Exec(ctx, `INSERT INTO emails VALUES ($1, $2, $3)`, e.To, e.Order, e.Body)
	}
	return nil, Receipt{"sent"}, err
}
