package wirefault

import (
	"bytes"
	"slices"
	"sync/atomic"
)

// Match narrows a fault. The zero value matches everything until the fault stops.
type Match struct {
	// Marker must occur in the bytes of the transaction or the frame.
	Marker string
	// Skip lets this many matches through first.
	Skip int
	// Times is how many matches the fault then strikes. Zero: all.
	Times int
}

type kind int

const (
	outage kind = iota
	swallow
	dropCommitReply
	holdCommit
	dropAnyAck
	dropAck
	dropHeartbeat
	dropPublish
	dropPubAck
)

// Fault is a fault that was armed on a Proxy.
type Fault struct {
	proxy   *Proxy
	kind    kind
	match   Match
	matched int // under the proxy's lock
	// A fault that swallows has a direction, and may take new connections too.
	direction Direction
	takesNew  bool

	fired, committed atomic.Int64
	settled          atomic.Int64
	hit, stopped     chan struct{}
}

// Fired is how often the fault has struck.
func (f *Fault) Fired() int { return int(f.fired.Load()) }

// Hit is closed when the fault first strikes.
func (f *Fault) Hit() <-chan struct{} { return f.hit }

// Stop ends the fault. What it holds goes on to the server.
func (f *Fault) Stop() {
	f.proxy.mu.Lock()
	defer f.proxy.mu.Unlock()
	f.proxy.remove(f)
}

func (f *Fault) fire() {
	if f.fired.Add(1) == 1 {
		close(f.hit)
	}
}

func (p *Proxy) arm(k kind, match Match) *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.add(k, match)
}

// add and remove need the lock.
func (p *Proxy) add(k kind, match Match) *Fault {
	f := &Fault{proxy: p, kind: k, match: match, hit: make(chan struct{}), stopped: make(chan struct{})}
	p.faults = append(p.faults, f)
	return f
}

func (p *Proxy) remove(f *Fault) {
	i := slices.Index(p.faults, f)
	if i < 0 {
		return
	}
	p.faults = slices.Delete(p.faults, i, i+1)
	close(f.stopped)
	if f.kind == swallow {
		p.stopSwallowing(f)
	}
	switch f {
	case p.cut:
		p.cut = nil
	case p.hole:
		p.hole = nil
	}
}

// strike returns the oldest fault, of these kinds, that takes data; or nil.
func (p *Proxy) strike(data []byte, kinds ...kind) *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range p.faults {
		spent := f.match.Times > 0 && f.matched >= f.match.Skip+f.match.Times
		if spent || !slices.Contains(kinds, f.kind) || !bytes.Contains(data, []byte(f.match.Marker)) {
			continue
		}
		if f.matched++; f.matched > f.match.Skip {
			return f
		}
	}
	return nil
}
