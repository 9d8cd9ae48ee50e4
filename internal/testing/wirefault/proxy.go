// Package wirefault is a loopback TCP proxy that injects faults between a client
// and a real server. Every fault counts how often it fired, so that a test can
// prove that it did.
package wirefault

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"sync"
	"sync/atomic"
)

// Proxy forwards connections to one server. It is safe for concurrent use.
type Proxy struct {
	listener net.Listener
	relay    func(*link) // speaks the protocol; returns when the link is finished
	closing  context.Context
	close    context.CancelFunc
	running  sync.WaitGroup

	accepted, toServer, toClient atomic.Int64
	distance                     atomic.Int64 // in nanoseconds

	mu     sync.Mutex
	target string
	links  map[*link]struct{}
	cut    *Fault // set while connections are refused
	hole   *Fault // set while nothing is forwarded
	faults []*Fault
}

// Stats counts what a Proxy has seen.
type Stats struct {
	Accepted int // connections, also those that a fault refused
	Open     int
	// Bytes forwarded in each direction.
	ToServer, ToClient int64
}

// Start starts a proxy that knows nothing of the protocol. target is host:port.
func Start(target string) (*Proxy, error) {
	p := &Proxy{}
	if err := p.listen(target, (*link).relayBytes); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Proxy) listen(target string, relay func(*link)) (err error) {
	if _, _, err := net.SplitHostPort(target); err != nil {
		return fmt.Errorf("wirefault: the server needs a host and a port: %w", err)
	}
	if p.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		return fmt.Errorf("wirefault: %w", err)
	}
	p.target, p.relay, p.links = target, relay, map[*link]struct{}{}
	p.closing, p.close = context.WithCancel(context.Background())
	p.running.Go(p.accept)
	return nil
}

// listenFor proxies the server of a URL, and returns that URL with the proxy in
// its place.
func (p *Proxy) listenFor(server string, relay func(*link)) (*url.URL, error) {
	u, err := url.Parse(server)
	if err != nil {
		return nil, fmt.Errorf("wirefault: %w", err)
	}
	if err := p.listen(u.Host, relay); err != nil {
		return nil, err
	}
	u.Host = p.Addr()
	return u, nil
}

func (p *Proxy) accept() {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.accepted.Add(1)
		l := newLink(p, client)
		p.mu.Lock()
		if p.cut != nil {
			p.cut.fire()
			l.reset()
		} else {
			p.links[l] = struct{}{}
			l.swallower.Store(p.swallowerOfNew())
			p.running.Go(l.serve)
		}
		p.mu.Unlock()
	}
}

// Addr is the host and port to connect to.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Stats returns the counts so far.
func (p *Proxy) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Stats{int(p.accepted.Load()), len(p.links), p.toServer.Load(), p.toClient.Load()}
}

// Cut ends all connections, and resets new ones as soon as they are accepted,
// until the fault stops. It fires once for each connection.
func (p *Proxy) Cut() *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cut == nil {
		p.cut = p.add(outage, Match{})
		for l := range p.links {
			p.cut.fire()
			l.reset()
		}
	}
	return p.cut
}

// BlackHole accepts connections and stays silent on them and on the open ones,
// until the fault stops. Not even a close gets through. As after a partition,
// what was sent in the meantime then arrives late. It fires once for each
// connection that it holds up.
func (p *Proxy) BlackHole() *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.hole == nil {
		p.hole = p.add(outage, Match{})
	}
	return p.hole
}

// SilenceOpen is BlackHole for the connections that are open now. New ones work.
func (p *Proxy) SilenceOpen() *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	silence := p.add(outage, Match{})
	for l := range p.links {
		l.silence = silence
	}
	return silence
}

// Heal stops every fault, and so releases held commits too.
func (p *Proxy) Heal() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.faults) > 0 {
		p.remove(p.faults[0])
	}
}

// Retarget sends new connections to another server, given as host:port or as a
// URL, and ends the open ones.
func (p *Proxy) Retarget(target string) {
	if u, err := url.Parse(target); err == nil && u.Host != "" {
		target = u.Host
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
	for l := range p.links {
		l.reset()
	}
}

// Close ends all connections and waits for the proxy's goroutines. A commit
// that is still held is never sent.
func (p *Proxy) Close() {
	p.close()
	_ = p.listener.Close() // It fails only on a second call.
	p.running.Wait()
}
