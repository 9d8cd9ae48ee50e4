package demo

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/request/gateway"
)

const (
	mailTool  = "mail_invoice"
	mails     = 40
	slowEvery = 5
	// The client gives up on a slow call well before the tool answers it.
	clientTimeout = time.Second
	slowCall      = 1500 * time.Millisecond
	clientTries   = 10
)

// toolsAct has no workers: one client calls one tool, directly and through the gateway.
func (d *demo) toolsAct(ctx context.Context) ([]result, error) {
	d.screen.say("\n%s\nAn agent should mail each of %d invoices once. The tool is slow to answer %d\n"+
		"times, so the MCP client times out and calls again.", d.screen.paint(bold, "Act 3: an MCP client that retries a tool"), mails, mails/slowEvery)
	r := result{what: "mails sent by the tool"}
	sides, ctx := errgroup.WithContext(ctx)
	for s := range side(len(r.tallies)) {
		sides.Go(func() error {
			err := d.mailThrough(ctx, s)
			r.tallies[s] = newTally(d.served(s, mailTool), mails, invoiceID)
			return err
		})
	}
	if err := sides.Wait(); err != nil {
		return nil, err
	}
	d.screen.table([2]string{"direct", "through semel mcp"}, []result{r})
	return []result{r}, nil
}

func (d *demo) mailThrough(ctx context.Context, s side) error {
	endpoint := d.providers[s].URL() + provider.ToolsPath
	if s == plain {
		return mailAll(ctx, endpoint)
	}

	upstream, err := gateway.ParseUpstream(endpoint)
	if err != nil {
		return err
	}
	front, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer front.Close()
	serving, stop := context.WithCancel(ctx)
	stopped := make(chan error, 1)
	go func() {
		stopped <- gateway.ServeHTTP(serving, gateway.Config{Pool: d.pool, Schema: schema, Logger: slog.New(slog.DiscardHandler)}, upstream, front)
	}()
	err = mailAll(ctx, "http://"+front.Addr().String())
	stop()
	return errors.Join(err, <-stopped)
}

func mailAll(ctx context.Context, endpoint string) error {
	web := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "agent"}, nil).
		Connect(ctx, &mcp.StreamableClientTransport{Endpoint: endpoint, HTTPClient: web}, nil)
	if err != nil {
		return err
	}
	defer session.Close()
	// An agent makes a few calls at a time, and sees each through before it goes on.
	for first := 0; first < mails; first += mails / 2 {
		var calls errgroup.Group
		for invoice := first; invoice < first+mails/2; invoice++ {
			calls.Go(func() error { return mailOne(ctx, session, invoice) })
		}
		if err := calls.Wait(); err != nil {
			return err
		}
	}
	return nil
}

func mailOne(ctx context.Context, session *mcp.ClientSession, invoice int) (err error) {
	for range clientTries {
		try, cancel := context.WithTimeout(ctx, clientTimeout)
		_, err = session.CallTool(try, &mcp.CallToolParams{Name: mailTool, Arguments: provider.Order{Customer: invoiceID(invoice)}})
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
	}
	return fmt.Errorf("mail %s: %w", invoiceID(invoice), err)
}
