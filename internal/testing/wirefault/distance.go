package wirefault

import (
	"net"
	"slices"
	"time"
)

// SetDistance adds a delay to every round trip of the connections that are opened
// from now on. It does not limit how much is on its way.
func (p *Proxy) SetDistance(roundTrip time.Duration) { p.distance.Store(int64(roundTrip)) }

// distantConn is a connection whose bytes arrive late.
type distantConn struct {
	net.Conn
	chunks chan chunk
	rest   []byte
}

type chunk struct {
	data    []byte
	arrives time.Time
}

// distant delays what is read from the link's server.
func (l *link) distant(delay time.Duration) net.Conn {
	c := &distantConn{Conn: l.server, chunks: make(chan chunk, 1024)}
	l.proxy.running.Go(func() {
		defer close(c.chunks)
		buffer := make([]byte, 32<<10)
		for {
			n, err := c.Conn.Read(buffer)
			if err != nil {
				return
			}
			select {
			case c.chunks <- chunk{slices.Clone(buffer[:n]), time.Now().Add(delay)}:
			case <-l.ctx.Done():
				return
			}
		}
	})
	return c
}

func (c *distantConn) Read(data []byte) (int, error) {
	if len(c.rest) == 0 {
		next, open := <-c.chunks
		if !open {
			return 0, net.ErrClosed
		}
		time.Sleep(time.Until(next.arrives))
		c.rest = next.data
	}
	n := copy(data, c.rest)
	c.rest = c.rest[n:]
	return n, nil
}
