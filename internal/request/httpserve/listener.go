package httpserve

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/semel/semel/internal/request"
)

const (
	// connMemory is about what net/http takes for a connection whose head is ordinary.
	connMemory = 24 << 10
	// ordinaryHead is what connMemory allows for a head, as headCost counts it.
	ordinaryHead = 8 << 10
	// lingerFor is how long a refused client has to read why.
	lingerFor = 500 * time.Millisecond
)

// headCost allows for net/http's growing buffer and its copy, and for an entry of a map for each line.
func headCost(p []byte) int {
	head, _, _ := bytes.Cut(p, []byte("\r\n\r\n"))
	return 3*len(head) + 128*bytes.Count(head, []byte("\n"))
}

// Limit returns a listener for a server of plain HTTP/1, whose connections and the heads of whose
// requests together take at most size bytes. A client beyond that is answered with 503, and refused is called.
func Limit(server *http.Server, listener *net.TCPListener, size int, refused func(*request.Problem)) net.Listener {
	type connKey struct{}
	server.ConnContext = func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) }
	server.ConnState = func(c net.Conn, state http.ConnState) {
		if state == http.StateIdle {
			c.(*limitedConn).awaitHead()
		}
	}
	next := server.Handler
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Context().Value(connKey{}).(*limitedConn).handled.Store(true)
		next.ServeHTTP(w, r)
	})
	return &limitedListener{listener, request.NewBudget(size), refused}
}

type limitedListener struct {
	*net.TCPListener
	budget  *request.Budget
	refused func(*request.Problem)
}

func (l *limitedListener) Accept() (net.Conn, error) {
	for {
		tcp, err := l.AcceptTCP()
		if err != nil {
			return nil, err
		}
		c := &limitedConn{TCPConn: tcp, listener: l, share: l.budget.Share()}
		if c.share.Take(connMemory) {
			return c, nil
		}
		go c.refuse()
	}
}

type limitedConn struct {
	*net.TCPConn
	listener *limitedListener
	share    *request.Share
	// handled is set from the end of a request's head to the end of its response.
	handled atomic.Bool
	head    atomic.Int64
}

func (c *limitedConn) awaitHead() {
	c.share.Keep(connMemory)
	c.head.Store(0)
	c.handled.Store(false)
}

func (c *limitedConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	if n == 0 || c.handled.Load() {
		return n, err
	}
	if cost := headCost(p[:n]); c.head.Add(int64(cost)) > ordinaryHead && !c.share.Take(cost) {
		c.refuse()
		// As a failed read of the network, to which net/http adds no answer of its own.
		return 0, &net.OpError{Op: "read", Err: request.ErrNoRoom}
	}
	return n, err
}

func (c *limitedConn) Close() error {
	defer c.share.Release()
	return c.TCPConn.Close()
}

// refuse waits for the client to leave, since a connection that is closed with unread bytes loses its answer.
func (c *limitedConn) refuse() {
	defer c.TCPConn.Close()
	problem := request.Overloaded()
	c.listener.refused(problem)
	status, header, body := problem.HTTP()
	response := http.Response{
		ProtoMajor: 1, ProtoMinor: 1, StatusCode: status, Header: header, Close: true,
		ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
	}
	if c.SetDeadline(time.Now().Add(lingerFor)) == nil && response.Write(c.TCPConn) == nil {
		_, _ = io.Copy(io.Discard, c.TCPConn)
	}
}
