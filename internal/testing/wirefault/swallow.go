package wirefault

// Direction is the way that bytes travel.
type Direction int

// The directions.
const (
	ToServer Direction = 1 << iota
	ToClient
	bothWays = ToServer | ToClient
)

// Forget is a firewall that has forgotten the connections which are open now. It
// swallows their bytes both ways, and neither side learns that the other has
// closed. New connections work. Unlike with SilenceOpen nothing arrives late:
// when the fault stops, the connections that lost bytes are reset. It fires once
// for each of those.
func (p *Proxy) Forget() *Fault { return p.swallow(bothWays, false) }

// CutOneWay is Forget for one direction, and for new connections too.
func (p *Proxy) CutOneWay(lost Direction) *Fault { return p.swallow(lost, true) }

func (p *Proxy) swallow(lost Direction, takesNew bool) *Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	f := p.add(swallow, Match{})
	f.direction, f.takesNew = lost, takesNew
	for l := range p.links {
		l.swallower.CompareAndSwap(nil, f)
	}
	return f
}

// swallowerOfNew and stopSwallowing need the lock.
func (p *Proxy) swallowerOfNew() *Fault {
	for _, f := range p.faults {
		if f.takesNew {
			return f
		}
	}
	return nil
}

func (p *Proxy) stopSwallowing(f *Fault) {
	for l := range p.links {
		switch {
		case l.swallower.Load() != f:
		case l.damaged.Load():
			l.reset() // It goes on swallowing, so that nothing follows the gap.
		default:
			l.swallower.Store(nil)
		}
	}
}

// swallows reports whether what is about to be sent is lost, and notes the loss.
func (l *link) swallows(direction Direction) bool {
	if l.swallower.Load() == nil {
		return false
	}
	l.proxy.mu.Lock()
	defer l.proxy.mu.Unlock()
	f := l.swallower.Load()
	if f == nil || f.direction&direction == 0 {
		return false
	}
	if !l.damaged.Swap(true) {
		f.fire()
	}
	return true
}
