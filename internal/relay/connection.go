package relay

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
)

// connection is the relay's own connection, made like the user's but with no
// reconnect buffer: a buffered publish could land minutes late, after another
// relay has proved it absent.
type connection struct {
	template jetstream.JetStream
	logger   *slog.Logger
	ackWait  time.Duration
	// changed is called when the connection is lost, and when it is back.
	changed func()

	mu      sync.Mutex
	js      jetstream.JetStream
	sockets *resetDialer
}

var errDisconnected = errors.New("not connected to NATS")

func (c *connection) connected() (jetstream.JetStream, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.js == nil || c.js.Conn().IsClosed() {
		js, err := c.dial()
		if err != nil {
			return nil, fmt.Errorf("connect to NATS: %w", err)
		}
		c.js = js
	}
	if !c.js.Conn().IsConnected() {
		return nil, errDisconnected
	}
	return c.js, nil
}

func (c *connection) dial() (jetstream.JetStream, error) {
	opts := c.template.Conn().Opts
	opts.Name = "semel relay " + opts.Name
	c.sockets = &resetDialer{base: opts.CustomDialer}
	if opts.CustomDialer == nil {
		c.sockets.base = cmp.Or(opts.Dialer, &net.Dialer{Timeout: opts.Timeout})
	}
	opts.CustomDialer = c.sockets
	opts.FlusherTimeout, opts.ReconnectOnFlusherError = max(c.ackWait, time.Second), true
	opts.ReconnectBufSize, opts.AllowReconnect, opts.MaxReconnect, opts.RetryOnFailedConnect = -1, true, -1, false
	opts.ReconnectWait, opts.PingInterval = min(opts.ReconnectWait, 500*time.Millisecond), min(opts.PingInterval, 10*time.Second)
	// The user's callbacks are about the user's connection.
	opts.ClosedCB, opts.DisconnectedCB, opts.ConnectedCB = nil, nil, nil
	opts.DiscoveredServersCB, opts.ReconnectErrCB, opts.LameDuckModeHandler = nil, nil, nil
	opts.ReconnectedCB = func(*nats.Conn) { c.changed() }
	opts.DisconnectedErrCB = func(*nats.Conn, error) { c.changed() }
	opts.AsyncErrorCB = func(_ *nats.Conn, _ *nats.Subscription, err error) {
		c.logger.Error("semel: NATS reported an error to the relay", "error", err)
	}
	conn, err := opts.Connect()
	if others := c.discovered(); err != nil && len(others) > 0 {
		opts.Servers = slices.Concat(opts.Servers, others)
		conn, err = opts.Connect()
	}
	if err != nil {
		return nil, err
	}
	if err := broker.CheckVersion(conn.ConnectedServerVersion()); err != nil {
		conn.Close()
		return nil, err
	}
	options := []jetstream.JetStreamOpt{
		jetstream.WithPublishAsyncTimeout(c.ackWait), jetstream.WithPublishAsyncMaxPending(2 * maxBatches * batchSize),
	}
	js, err := jetstream.NewWithAPIPrefix(conn, broker.APIPrefix(c.template), options...)
	if err != nil {
		conn.Close()
	}
	return js, err
}

// discovered lists the servers that the user's connection has heard of, with the
// credentials of the URL that it was given.
func (c *connection) discovered() []string {
	conn := c.template.Conn()
	servers := conn.DiscoveredServers()
	for _, given := range slices.Concat(conn.Opts.Servers, []string{conn.Opts.Url}) {
		if at := strings.LastIndex(given, "@"); at >= 0 {
			credentials := given[:at+1]
			if _, rest, ok := strings.Cut(credentials, "://"); ok {
				credentials = rest
			}
			for i, server := range servers {
				servers[i] = strings.Replace(server, "://", "://"+credentials, 1)
			}
			break
		}
	}
	return servers
}

// flushOrReset is called after NATS gave no answer, before the rows are given back.
// If the server answers a ping, it has read all that was sent before. If not, the
// socket is reset, so that those bytes are not sent when the link heals.
func (c *connection) flushOrReset(js jetstream.JetStream) (wasReset bool) {
	c.mu.Lock()
	sockets, current := c.sockets, c.js == js
	c.mu.Unlock()
	if !current {
		return false
	}
	// The reset runs beside the ping, which may itself wait for a write that is stuck.
	reset := sockets.resetter()
	timer := time.AfterFunc(c.ackWait/2, reset)
	err := js.Conn().FlushTimeout(c.ackWait)
	timer.Stop()
	if err != nil {
		reset()
	}
	return err != nil
}

// resetDialer makes sockets that drop what is unsent when they close. The kernel
// would otherwise go on sending it through a partition, which makes its buffer one
// more reconnect buffer.
type resetDialer struct {
	base nats.CustomDialer

	mu     sync.Mutex
	latest net.Conn
}

func (d *resetDialer) Dial(network, address string) (net.Conn, error) {
	conn, err := d.base.Dial(network, address)
	if err != nil {
		return nil, err
	}
	if tcp, ok := conn.(interface{ SetLinger(seconds int) error }); ok {
		_ = tcp.SetLinger(0) // It fails only on a connection that is gone.
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.latest = conn
	return conn, nil
}

// SkipTLSHandshake passes on the client's question to a user's dialer.
func (d *resetDialer) SkipTLSHandshake() bool {
	base, ok := d.base.(interface{ SkipTLSHandshake() bool })
	return ok && base.SkipTLSHandshake()
}

// resetter returns a function that closes the socket which is now in use. The client
// then reconnects.
func (d *resetDialer) resetter() func() {
	d.mu.Lock()
	defer d.mu.Unlock()
	conn := d.latest
	return func() {
		if conn != nil { // A server in this process needs no socket.
			_ = conn.Close() // It may be closed already.
		}
	}
}

func (c *connection) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.js != nil {
		c.js.CleanupPublisher()
		c.js.Conn().Close()
		c.js = nil
	}
}
