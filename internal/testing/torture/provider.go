package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"
)

// visitTime is how long a visit takes.
const visitTime = 100 * time.Millisecond

// The calls to each service go round a cycle, so that even a short run meets every mishap.
const (
	mishapCycle = 24

	turnRefused    = 11
	turnIgnored    = 19 // The provider hangs up, and does nothing.
	turnUnanswered = 3  // The provider acts, and then hangs up.
)

// entry is a line of the provider's log: something that it did, or a visit.
type entry struct {
	request
	id int64
	// nth counts its service's entries for this number, from 1.
	nth int
	at  time.Time
}

// ledger is the provider's log: the entries of each service by their number, oldest first.
type ledger map[service]map[int][]entry

// total counts a service's entries.
func (l ledger) total(s service) (entries int) {
	for _, some := range l[s] {
		entries += len(some)
	}
	return entries
}

// traffic counts the calls and the lookups that did not go well.
type traffic struct{ refused, unanswered, missed int }

// provider is the outside world. Now and then it refuses a call, or hangs up
// before or after acting on it.
type provider struct {
	mcp http.Handler

	mu          sync.Mutex
	log         ledger
	lastID      int64
	turns       map[service]int
	byReference map[string]record
	traffic
}

// record is what a lookup finds.
type record struct {
	id int64
	// The first lookup misses an unanswered call, if it comes before lagsUntil, which is
	// within the settle time. So the task runs again while the outcome is unknown.
	lagsUntil time.Time
}

func newProvider() *provider {
	p := &provider{log: ledger{}, turns: map[service]int{}, byReference: map[string]record{}}
	p.mcp = p.tools()
	return p
}

// books is for when the workers have stopped.
func (p *provider) books() (ledger, traffic) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.log), p.traffic
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == toolsPath {
		p.mcp.ServeHTTP(w, r)
		return
	}
	if r.Method == http.MethodGet {
		_, _ = fmt.Fprint(w, p.lookUp(r.URL.Query().Get("reference")))
		return
	}
	var c call
	if json.NewDecoder(r.Body).Decode(&c) != nil {
		panic(http.ErrAbortHandler) // The caller died in mid-request.
	}
	to := service(r.URL.Path)
	if strings.HasPrefix(r.URL.Path, "/visits/") {
		visits := p.note(to, c.request).nth
		time.Sleep(visitTime)
		_, _ = fmt.Fprint(w, visits)
		return
	}
	id, refused := p.answer(to, c)
	switch {
	case refused:
		w.WriteHeader(http.StatusServiceUnavailable)
	case id == 0:
		panic(http.ErrAbortHandler)
	default:
		_, _ = fmt.Fprint(w, id)
	}
}

func (p *provider) lookUp(reference string) (id int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	found := p.byReference[reference]
	if time.Now().Before(found.lagsUntil) {
		p.missed++
		p.byReference[reference] = record{id: found.id}
		return 0
	}
	return found.id
}

// note logs a request that meets no mishap.
func (p *provider) note(to service, r request) entry {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.write(to, r)
}

func (p *provider) write(to service, r request) entry {
	if p.log[to] == nil {
		p.log[to] = map[int][]entry{}
	}
	p.lastID++
	e := entry{request: r, id: p.lastID, nth: len(p.log[to][r.N]) + 1, at: time.Now()}
	p.log[to][r.N] = append(p.log[to][r.N], e)
	return e
}

// answer returns no id for a call that is to go unanswered.
func (p *provider) answer(to service, c call) (id int64, refused bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(c.Deadline) > settle {
		// The settle time is a promise about the provider, so it keeps it, even
		// for a caller that was frozen with its request half sent.
		p.refused++
		return 0, true
	}
	p.turns[to]++
	turn := p.turns[to] % mishapCycle
	switch turn {
	case turnRefused:
		p.refused++
		return 0, true
	case turnIgnored:
		p.unanswered++
		return 0, false
	}
	done := p.byReference[c.Reference]
	if to != mails || done.id == 0 {
		done.id = p.write(to, c.request).id
	}
	id = done.id
	if turn == turnUnanswered {
		p.unanswered++
		id, done.lagsUntil = 0, c.Deadline.Add(settle/2)
	}
	p.byReference[c.Reference] = done
	return id, false
}
