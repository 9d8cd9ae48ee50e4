package examples_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"
)

// fault is what the provider does with a customer's first call. A customer is
// named "fault/number".
type fault string

const (
	healthy    fault = "healthy"
	declined   fault = "declined"
	refused    fault = "refused"
	throttled  fault = "throttled"
	dropBefore fault = "drop-before"
	failBefore fault = "500-before"
	dropAfter  fault = "drop-after"
	failAfter  fault = "500-after"
	garbled    fault = "garbled"
	late       fault = "late"    // charges after the caller has given up
	hanging    fault = "hanging" // charges, and says nothing until the caller is gone
)

// provider is the contract's payment service. It does not deduplicate.
type provider struct {
	url string

	mu      sync.Mutex
	calls   map[string]int // by customer
	fired   map[fault]int
	lookups map[string]int // by reference
	charges []charge
}

type charge struct {
	ID                  string `json:"id"`
	reference, customer string
}

func newProvider(t *testing.T) *provider {
	p := &provider{calls: map[string]int{}, fired: map[fault]int{}, lookups: map[string]int{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges", p.charge)
	mux.HandleFunc("GET /charges", p.lookUp)
	mux.HandleFunc("POST /refunds", p.charge)
	mux.HandleFunc("GET /refunds", p.lookUp)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	p.url = server.URL
	return p
}

func (p *provider) charge(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Reference, Customer string
		Cents               int
	}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil || request.Reference == "" || request.Cents != centsOf(request.Customer) {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	f := healthy
	p.mu.Lock()
	if p.calls[request.Customer]++; p.calls[request.Customer] == 1 {
		name, _, _ := strings.Cut(request.Customer, "/")
		f = fault(name)
	}
	p.fired[f]++
	p.mu.Unlock()

	if status, ok := map[fault]int{declined: 402, throttled: 429, refused: 503, failBefore: 500}[f]; ok {
		w.WriteHeader(status)
		return
	}
	switch f {
	case dropBefore:
		panic(http.ErrAbortHandler)
	case late:
		<-r.Context().Done()
		// Best just after a lookup has found nothing, but well inside the settle time.
		for end := time.Now().Add(2 * time.Second); time.Now().Before(end) && p.lookedUp(request.Reference) < 2; {
			time.Sleep(10 * time.Millisecond)
		}
	}
	p.mu.Lock()
	made := charge{fmt.Sprint("ch_", len(p.charges)), request.Reference, request.Customer}
	p.charges = append(p.charges, made)
	p.mu.Unlock()
	switch f {
	case dropAfter:
		panic(http.ErrAbortHandler)
	case failAfter:
		w.WriteHeader(http.StatusInternalServerError)
	case hanging:
		<-r.Context().Done()
	case garbled:
		w.WriteHeader(http.StatusCreated)
		_, _ = w.Write([]byte(`{}`))
	default:
		w.WriteHeader(http.StatusCreated)
		_ = json.NewEncoder(w).Encode(made)
	}
}

// centsOf is the only amount that the provider accepts for a customer.
func centsOf(customer string) int {
	if strings.HasSuffix(customer, "/large") {
		return 50_001
	}
	return 100
}

// lookUp fails each reference's first lookup, in ways that could be misread as
// "no such charge".
func (p *provider) lookUp(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	reference := r.URL.Query().Get("reference")
	if p.lookups[reference]++; p.lookups[reference] == 1 {
		broken := []struct {
			status int
			body   string
		}{{503, `[]`}, {404, `[]`}, {200, `null`}, {200, ``}}[len(p.lookups)%4]
		w.WriteHeader(broken.status)
		_, _ = w.Write([]byte(broken.body))
		return
	}
	found := []charge{}
	for _, c := range p.charges {
		if c.reference == reference {
			found = append(found, c)
		}
	}
	_ = json.NewEncoder(w).Encode(found)
}

func (p *provider) lookedUp(reference string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lookups[reference]
}

func (p *provider) count(f fault) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.fired[f]
}

// charged lists the customer of each charge, and the same with its id.
func (p *provider) charged() (customers, withIDs []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.charges {
		customers, withIDs = append(customers, c.customer), append(withIDs, c.customer+" "+c.ID)
	}
	return customers, withIDs
}
