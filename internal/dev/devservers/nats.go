package devservers

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// NATSOptions configures StartNATS.
type NATSOptions struct {
	// Port is the loopback port. Default: a free one.
	Port int
	// Dir holds the streams, is reused by the next start and is kept by Close.
	// Default: a temporary directory.
	Dir string
	// Quick is as in PostgresOptions.
	Quick bool
	// MaxPayload is the size limit of a message in bytes. Default: 1 MiB.
	MaxPayload int32
	// User and Password, or else Token, are demanded of clients if set.
	User, Password, Token string
	// TLS, if set, is demanded of clients. See SelfSigned.
	TLS *tls.Config
	// Configure may change any other option. It runs before every start.
	Configure func(*server.Options)
}

// NATS is a NATS server with JetStream, inside this process. It is safe for
// concurrent use.
type NATS struct {
	opts      NATSOptions // with Port and Dir filled in
	temporary bool

	mu     sync.Mutex
	server *server.Server // nil while stopped
	closed bool
}

// StartNATS starts a server and waits until it accepts connections.
func StartNATS(opts NATSOptions) (*NATS, error) {
	n := &NATS{opts: opts, temporary: opts.Dir == ""}
	if n.temporary {
		var err error
		if n.opts.Dir, err = (account{}).tempDir("semel-nats-", opts.Quick); err != nil {
			return nil, fmt.Errorf("start NATS: %w", err)
		}
	}
	err := onPort(opts.Port, func(port int) error {
		n.opts.Port = port
		return n.start()
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start NATS: %w", err), n.Close())
	}
	return n, nil
}

// Addr is the server's host and port.
func (n *NATS) Addr() string { return address(n.opts.Port) }

// URL is the address to connect to, with the credentials if there are any.
func (n *NATS) URL() string {
	u := url.URL{Scheme: "nats", Host: n.Addr()}
	if n.opts.TLS != nil {
		u.Scheme = "tls"
	}
	if n.opts.User != "" {
		u.User = url.UserPassword(n.opts.User, n.opts.Password)
	} else if n.opts.Token != "" {
		u.User = url.User(n.opts.Token)
	}
	return u.String()
}

// StoreDir is the directory that holds the streams.
func (n *NATS) StoreDir() string { return n.opts.Dir }

// Server is the running server, or nil while it is stopped.
func (n *NATS) Server() *server.Server {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.server
}

// Start starts a stopped server again, on the same port and store.
func (n *NATS) Start() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return errors.New("start NATS: it is closed")
	}
	if n.server != nil {
		return nil
	}
	if err := untilPortIsFree(n.start); err != nil {
		return fmt.Errorf("start NATS: %w", err)
	}
	return nil
}

func (n *NATS) start() error {
	opts := &server.Options{
		Host: loopback, Port: n.opts.Port, NoSigs: true,
		JetStream: true, StoreDir: n.opts.Dir, MaxPayload: n.opts.MaxPayload,
		Username: n.opts.User, Password: n.opts.Password, Authorization: n.opts.Token,
		// The default two seconds refuse honest clients on a busy machine.
		AuthTimeout: 30, TLSTimeout: 30,
	}
	if n.opts.TLS != nil {
		opts.TLSConfig = n.opts.TLS.Clone()
	}
	if n.opts.Configure != nil {
		n.opts.Configure(opts)
	}
	s, err := server.NewServer(opts)
	if err != nil {
		return err
	}
	fatal := make(fatalLog, 1)
	s.SetLogger(fatal, false, false)
	s.Start()
	err = waitFor(context.Background(), "NATS to accept connections", func(context.Context) (bool, error) {
		select {
		case err := <-fatal:
			return true, err
		default:
			return s.ReadyForConnections(time.Millisecond), nil
		}
	})
	n.server = s
	if err != nil {
		n.stop()
	}
	return err
}

// Stop shuts the server down and keeps its store.
func (n *NATS) Stop() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stop()
}

func (n *NATS) stop() {
	if n.server != nil {
		n.server.Shutdown()
		n.server.WaitForShutdown()
		n.server = nil
	}
}

// Close stops the server for good and removes a temporary store.
func (n *NATS) Close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stop()
	n.closed = true
	if n.temporary {
		return os.RemoveAll(n.opts.Dir)
	}
	return nil
}

// fatalLog keeps the first fatal message: an embedded server has no other way
// to say why it did not start.
type fatalLog chan error

func (l fatalLog) Fatalf(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	if strings.HasPrefix(format, "Error listening on") {
		err = fmt.Errorf("%w: %w", errPortTaken, err)
	}
	select {
	case l <- err:
	default:
	}
}

func (fatalLog) Noticef(string, ...any) {}
func (fatalLog) Warnf(string, ...any)   {}
func (fatalLog) Errorf(string, ...any)  {}
func (fatalLog) Debugf(string, ...any)  {}
func (fatalLog) Tracef(string, ...any)  {}
