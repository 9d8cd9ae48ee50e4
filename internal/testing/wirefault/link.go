package wirefault

import (
	"bufio"
	"context"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// maxFrame is far above what tests send. It keeps a peer that speaks another
// protocol from making the proxy allocate whatever its bytes happen to spell.
const maxFrame = 256 << 20

// link is one client's connection and its counterpart to the server.
type link struct {
	proxy          *Proxy
	client, server net.Conn
	ctx            context.Context
	end            context.CancelFunc // closes both connections

	heldUpBy atomic.Pointer[Fault] // the black hole that last counted this link
	silence  *Fault                // a black hole for this link alone; under the proxy's lock

	// swallower takes the link's bytes, and damaged is set once it has taken some.
	swallower atomic.Pointer[Fault]
	damaged   atomic.Bool
}

func newLink(p *Proxy, client net.Conn) *link {
	l := &link{proxy: p, client: client}
	l.ctx, l.end = context.WithCancel(p.closing)
	return l
}

// reset ends the link, and shows the client an error in place of a clean close.
func (l *link) reset() {
	if tcp, ok := l.client.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	l.end()
	_ = l.client.Close()
}

func (l *link) serve() {
	p := l.proxy
	defer func() {
		l.end()
		_ = l.client.Close()
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.links, l)
	}()
	if l.pass() != nil {
		return
	}
	p.mu.Lock()
	target := p.target
	p.mu.Unlock()
	var err error
	if l.server, err = new(net.Dialer).DialContext(l.ctx, "tcp", target); err != nil {
		return
	}
	p.running.Go(func() {
		<-l.ctx.Done()
		_, _ = l.client.Close(), l.server.Close()
	})
	p.relay(l)
}

// pass waits while there is a black hole.
func (l *link) pass() error {
	for l.ctx.Err() == nil {
		l.proxy.mu.Lock()
		hole := l.proxy.hole
		if slices.Contains(l.proxy.faults, l.silence) {
			hole = l.silence
		}
		l.proxy.mu.Unlock()
		if hole == nil {
			return nil
		}
		if l.heldUpBy.Swap(hole) != hole {
			hole.fire()
		}
		select {
		case <-hole.stopped:
		case <-l.ctx.Done():
		}
	}
	return l.ctx.Err()
}

// flow is one direction of a link. Output is buffered, and flushed whenever the
// input runs dry.
type flow struct {
	in  *bufio.Reader
	out *bufio.Writer
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(data []byte) (int, error) { return f(data) }

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(data []byte) (int, error) { return f(data) }

// run calls the two functions, one for each direction, and waits for both.
func (l *link) run(fromClient, fromServer func(flow)) {
	var both sync.WaitGroup
	both.Go(func() {
		l.pump(l.client, l.server, ToServer, fromClient)
		// Only half, so that the server can still answer what it was sent.
		if tcp, ok := l.server.(*net.TCPConn); ok {
			_ = tcp.CloseWrite()
		}
	})
	server := l.server
	if delay := time.Duration(l.proxy.distance.Load()); delay > 0 {
		server = l.distant(delay)
	}
	l.pump(server, l.client, ToClient, fromServer)
	l.end()
	both.Wait()
}

func (l *link) pump(from, to net.Conn, direction Direction, forward func(flow)) {
	count := &l.proxy.toServer
	if direction == ToClient {
		count = &l.proxy.toClient
	}
	out := bufio.NewWriterSize(writerFunc(func(data []byte) (int, error) {
		if err := l.pass(); err != nil {
			return 0, err
		}
		if l.swallows(direction) {
			return len(data), nil
		}
		// Counted first, so that whoever has received bytes finds them in Stats.
		count.Add(int64(len(data)))
		n, err := to.Write(data)
		count.Add(int64(n - len(data)))
		return n, err
	}), 32<<10)
	in := bufio.NewReaderSize(readerFunc(func(data []byte) (int, error) {
		if err := out.Flush(); err != nil {
			return 0, err
		}
		return from.Read(data)
	}), 32<<10)
	forward(flow{in, out})
	_ = out.Flush()
	_ = l.pass() // A close does not cross a black hole either.
	if l.swallows(direction) {
		<-l.ctx.Done()
	}
}

// send queues data. A failure shows in the next read, which flushes.
func (f flow) send(data []byte) { _, _ = f.out.Write(data) }

// readMore appends the next n bytes of input to frame.
func (f flow) readMore(frame []byte, n int) ([]byte, bool) {
	if n < 0 || n > maxFrame {
		return nil, false
	}
	frame = append(frame, make([]byte, n)...)
	_, err := io.ReadFull(f.in, frame[len(frame)-n:])
	return frame, err == nil
}

func (l *link) relayBytes() {
	forward := func(f flow) {
		buffer := make([]byte, 32<<10)
		for {
			n, err := f.in.Read(buffer)
			f.send(buffer[:n])
			if err != nil {
				return
			}
		}
	}
	l.run(forward, forward)
}
