package demo

import (
	"encoding/json"
	"maps"
	"net"
	"net/http"
	"sync"
	"time"
)

// provider is a payment service that does not deduplicate, and drops some
// connections. Which ones depends on the invoice alone, so both sides meet the
// same faults.
type provider struct {
	url    string
	server *http.Server

	mu       sync.Mutex
	accounts [2]account
}

// account is what the provider knows of one side.
type account struct {
	calls, charges map[string]int // by invoice
	references     map[string]bool
}

// The first call for one invoice in so many is dropped after, or before, it is charged.
const (
	dropAfterEvery  = 10
	dropBeforeEvery = 20
	providerLatency = 100 * time.Millisecond
)

func startProvider() (*provider, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &provider{url: "http://" + listener.Addr().String()}
	mux := http.NewServeMux()
	for s := range side(len(p.accounts)) {
		a := account{calls: map[string]int{}, charges: map[string]int{}, references: map[string]bool{}}
		p.accounts[s] = a
		mux.HandleFunc("POST /"+s.String(), func(w http.ResponseWriter, r *http.Request) { p.charge(a, w, r) })
		mux.HandleFunc("GET /"+s.String(), func(w http.ResponseWriter, r *http.Request) { p.find(a, w, r) })
	}
	p.server = &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
	go func() { _ = p.server.Serve(listener) }()
	return p, nil
}

func (p *provider) close() { _ = p.server.Close() }

func (p *provider) charge(a account, w http.ResponseWriter, r *http.Request) {
	var c charge
	if err := json.NewDecoder(r.Body).Decode(&c); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	id := invoiceID(c.Invoice - 1)
	p.mu.Lock()
	a.calls[id]++
	dropAfter := a.calls[id] == 1 && c.Invoice%dropAfterEvery == 0
	dropBefore := a.calls[id] == 1 && (c.Invoice+1)%dropBeforeEvery == 0
	if !dropBefore {
		a.charges[id]++
		a.references[r.URL.Query().Get("reference")] = true
	}
	p.mu.Unlock()

	time.Sleep(providerLatency)
	if dropAfter || dropBefore {
		panic(http.ErrAbortHandler)
	}
	w.WriteHeader(http.StatusCreated)
}

func (p *provider) find(a account, w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	found := a.references[r.URL.Query().Get("reference")]
	p.mu.Unlock()
	_ = json.NewEncoder(w).Encode(found)
}

// charged is how often a side was charged for each invoice.
func (p *provider) charged(s side) map[string]int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.accounts[s].charges)
}
