package request

import (
	"context"
	"math"
	"sync"
	"time"
)

const (
	// DefaultMaxInFlight is the default of Config.MaxInFlight.
	DefaultMaxInFlight = 256 << 20
	// MinInFlight is the least that it may be.
	MinInFlight = 64 << 20

	// ParseCopies is how many times its size a body can take while it is fingerprinted.
	ParseCopies = 16
	// responseCopies is the same for a response while it is gathered, encoded and stored.
	responseCopies = 4
	// smallResponse is the size up to which a response is covered by what its request took to start.
	smallResponse = 4 << 10
	// parseWait is how long a body waits for others to be parsed.
	parseWait = 2 * time.Second
	// responseWait is how long a response waits for room.
	responseWait = 45 * time.Second
)

// memory is a server's bytes in flight, in four equal parts, so that what stalls
// in one cannot stop the others.
type memory struct {
	// Clients that stall hold bodies, and those that do not read hold responses.
	bodies, responses *Budget
	// These two come free without a client's help, so they are worth waiting for.
	parsing, reserve *Budget
}

func newMemory(size, maxRequest int) memory {
	part := size / 4
	return memory{
		bodies: NewBudget(max(part, 2*min(maxRequest, math.MaxInt/2))), responses: NewBudget(part),
		parsing: NewBudget(part), reserve: NewBudget(part),
	}
}

// Allowance is the memory of one request. It is safe for concurrent use.
type Allowance struct {
	// Body is for the request's body.
	Body *Share

	server *Server
	// ended also stops a handler that was left behind from taking more.
	ended context.Context
	end   context.CancelFunc

	mu                sync.Mutex
	response, reserve *Share
	covered           int // the size of response that there is room for
}

// Allow returns an empty allowance, which must be released.
func (s *Server) Allow() *Allowance {
	m := s.memory
	a := &Allowance{server: s, Body: m.bodies.Share(), response: m.responses.Share(), reserve: m.reserve.Share(), covered: smallResponse}
	a.ended, a.end = context.WithCancel(context.Background())
	return a
}

// Release gives everything back.
func (a *Allowance) Release() {
	a.end()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.Body.Release()
	a.response.Release()
	a.reserve.Release()
}

// Adopt counts a body that is in memory already, and whose size another has bounded.
func (a *Allowance) Adopt(size int) bool {
	return a.Body.Take(min(size, a.server.memory.bodies.largestShare()))
}

// Parse calls parse once there is room for n bytes, or reports that there was
// none in time. Of those that need half of all or more, one runs at a time.
func (a *Allowance) Parse(ctx context.Context, n int, parse func()) bool {
	ctx, cancel := context.WithTimeout(ctx, parseWait)
	defer cancel()
	budget := a.server.memory.parsing
	share := budget.Share()
	defer share.Release()
	if !share.Wait(ctx, min(n, budget.size/2)) {
		return false
	}
	parse()
	return true
}

// Start takes what a running request needs: room for a small response, and n bytes more.
func (a *Allowance) Start(n int) bool { return a.response.Take(responseCopies*smallResponse + n) }

// Grow makes room for the response to reach a size. Its work has been done by then,
// so it waits rather than refuse, unless the handler's ctx ends.
func (a *Allowance) Grow(ctx context.Context, size int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	m := a.server.memory
	switch {
	case a.ended.Err() != nil:
		return false
	case size <= a.covered:
		return true
	// The other half is kept for responses that are being sent.
	case m.responses.Used() < m.responses.size/2 && a.response.Take(responseCopies*(size-a.covered)):
		a.covered = size
		return true
	case hasTx(ctx):
		return true // Others may need its connection to finish. The pool bounds these.
	}
	ctx, cancel := context.WithTimeout(ctx, responseWait)
	defer cancel()
	defer context.AfterFunc(a.ended, cancel)()
	if !a.reserve.Wait(ctx, min(responseCopies*a.server.MaxResponse, m.reserve.largestShare())) {
		return false
	}
	a.covered = math.MaxInt
	return true
}

// Send trades the room for a response for n bytes, which a slow client may hold for long.
func (a *Allowance) Send(n int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.reserve.Release()
	return a.response.resize(min(n, a.server.memory.responses.size/2))
}
