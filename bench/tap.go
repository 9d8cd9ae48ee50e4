package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/url"
	"sync"
	"sync/atomic"
)

// traffic is what a tap counts.
type traffic struct{ statements, transactions int64 }

// A tap is a proxy that counts Postgres's answers. The server's own statistics
// will not do: an idle session reports them up to ten seconds late.
type tap struct {
	url                      string
	listener                 net.Listener
	running                  sync.WaitGroup
	statements, transactions atomic.Int64
}

func newTap(ctx context.Context, databaseURL string) (*tap, error) {
	u, err := url.Parse(databaseURL)
	if err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	server, query := u.Host, u.Query()
	query.Set("sslmode", "disable")
	u.Host, u.RawQuery = listener.Addr().String(), query.Encode()
	t := &tap{url: u.String(), listener: listener}
	t.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			t.running.Go(func() { t.serve(ctx, client, server) })
		}
	})
	return t, nil
}

// serve ends when either side hangs up. It has no error to report: the worker does that.
func (t *tap) serve(ctx context.Context, client net.Conn, address string) {
	defer func() { _ = client.Close() }()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return
	}
	t.running.Go(func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	})

	// A message is a type byte, then a length that counts itself, then the body.
	answers := bufio.NewReader(io.TeeReader(server, client))
	executed := false
	for {
		head, err := answers.Peek(5)
		if err != nil {
			return
		}
		kind, length := head[0], binary.BigEndian.Uint32(head[1:])
		switch kind {
		case 'C', 'I', 'E': // a statement completed, was empty or failed
			t.statements.Add(1)
			executed = true
		case 'Z': // ready for a query; the body is 'I' outside a transaction
			if ready, err := answers.Peek(6); err == nil && ready[5] == 'I' && executed {
				t.transactions.Add(1)
				executed = false
			}
		}
		if _, err := answers.Discard(1 + int(length)); err != nil {
			return
		}
	}
}

// take returns the traffic since the last call.
func (t *tap) take() traffic {
	return traffic{t.statements.Swap(0), t.transactions.Swap(0)}
}

// close waits for the clients to hang up.
func (t *tap) close() error {
	err := t.listener.Close()
	t.running.Wait()
	return err
}
