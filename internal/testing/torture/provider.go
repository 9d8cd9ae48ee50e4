package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

type request struct {
	N     int   `json:"n"`
	Cents int64 `json:"cents"`
}

// call is a request on the wire.
type call struct {
	request
	Reference string
	Deadline  time.Time
}

// entry is a line of the provider's log: something that it did.
type entry struct {
	request
	id   int64
	mail bool
}

// provider is the outside world. Now and then it refuses a call, or hangs up
// before or after acting on it.
type provider struct {
	mu          sync.Mutex
	dice        *rand.Rand
	log         []entry
	byReference map[string]int64

	calls, refused, unanswered, late, lookups int
}

func newProvider(seed uint64) *provider {
	return &provider{dice: rand.New(rand.NewPCG(seed, 0)), byReference: map[string]int64{}}
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var c call
	if r.Method == http.MethodPost && json.NewDecoder(r.Body).Decode(&c) != nil {
		panic(http.ErrAbortHandler) // The caller died in mid-request.
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.Method == http.MethodGet {
		p.lookups++
		_, _ = fmt.Fprint(w, p.byReference[r.URL.Query().Get("reference")])
		return
	}
	p.calls++
	roll := p.dice.IntN(40)
	switch {
	case time.Since(c.Deadline) > settle:
		// The settle time is a promise about the provider, so it keeps it, even
		// for a caller that was frozen with its request half sent.
		p.late++
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	case roll == 0:
		p.refused++
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	mail := r.URL.Path == "/mails"
	if roll != 1 && (!mail || p.byReference[c.Reference] == 0) {
		id := int64(len(p.log) + 1)
		p.log, p.byReference[c.Reference] = append(p.log, entry{c.request, id, mail}), id
	}
	if roll <= 2 {
		p.unanswered++
		panic(http.ErrAbortHandler)
	}
	_, _ = fmt.Fprint(w, p.byReference[c.Reference])
}

type providerClient struct {
	url    string
	client *http.Client
}

func newProviderClient(url string) providerClient {
	return providerClient{url, &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 32}}}
}

func (c providerClient) post(path string) func(context.Context, string, request) (int64, error) {
	return func(ctx context.Context, reference string, in request) (int64, error) {
		deadline, _ := ctx.Deadline()
		body, err := json.Marshal(call{in, reference, deadline})
		if err != nil {
			return 0, err
		}
		return c.do(ctx, http.MethodPost, path, body)
	}
}

func (c providerClient) lookup(ctx context.Context, reference string, _ request) (int64, effect.Status, error) {
	id, err := c.do(ctx, http.MethodGet, "/charges?reference="+url.QueryEscape(reference), nil)
	if id == 0 {
		return 0, effect.Absent, err
	}
	return id, effect.Done, err
}

func (c providerClient) do(ctx context.Context, method, path string, body []byte) (id int64, err error) {
	req, err := http.NewRequestWithContext(ctx, method, c.url+path, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	resp, err := c.client.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusServiceUnavailable {
		return 0, semel.Definite(errors.New("the provider refused the call"))
	}
	err = json.NewDecoder(resp.Body).Decode(&id)
	return id, err
}
