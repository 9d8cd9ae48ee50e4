// Package provider is a stand-in for a payment service, for the demo and the tests.
// It does not deduplicate, and its calls go wrong as its owner plans.
//
// It speaks the protocol of the examples. Every path is a service with books of
// its own: POST makes a payment, and GET lists those with a reference.
package provider

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
)

// Order is what a caller wants to be paid.
type Order struct {
	Customer string `json:"customer"`
	Cents    int64  `json:"cents"`
}

// Request is the body of a call.
type Request struct {
	Order
	Reference string `json:"reference"`
	// Deadline is when the caller gives up, if it says.
	Deadline time.Time `json:"deadline,omitzero"`
}

// Receipt is the answer to a call, and an entry in the answer to a lookup.
type Receipt struct {
	ID  int64 `json:"id,string"`
	Nth int   `json:"nth"` // of the call that made the payment
}

// Config describes a provider.
type Config struct {
	// Plan chooses what becomes of each call. It is called for one at a time.
	Plan func(Call) Fate
	// BreakFirstLookup fails each reference's first lookup, in ways that a careless
	// client would read as "no such payment".
	BreakFirstLookup bool
	// Tools are services that can also be called as MCP tools, at ToolsPath.
	Tools []string
}

// Server is a running provider. It is safe for concurrent use.
type Server struct {
	config Config
	web    *http.Server

	mu       sync.Mutex
	payments []Payment
	calls    map[entry]int // by customer
	records  map[entry]*record
	stats    Stats
}

// Start starts a provider on loopback.
func Start(config Config) (*Server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, fmt.Errorf("start the stand-in provider: %w", err)
	}
	s := &Server{config: config, calls: map[entry]int{}, records: map[entry]*record{}, stats: Stats{Calls: map[Mishap]int{}}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /", s.serveCall)
	mux.HandleFunc("GET /", s.serveLookup)
	tools := s.tools()
	for _, method := range []string{"POST ", "GET "} {
		mux.Handle(method+ToolsPath, tools)
	}
	s.web = &http.Server{Addr: listener.Addr().String(), Handler: mux, ReadHeaderTimeout: time.Minute}
	go func() { _ = s.web.Serve(listener) }() // It ends with Close.
	return s, nil
}

// URL is where the provider listens.
func (s *Server) URL() string { return "http://" + s.web.Addr }

// Close ends the calls that are under way too.
func (s *Server) Close() { _ = s.web.Close() }

func serviceOf(r *http.Request) string { return strings.TrimPrefix(r.URL.Path, "/") }

func (s *Server) serveCall(w http.ResponseWriter, r *http.Request) {
	// The server notices a caller's hang-up only once the body has been read to its end.
	body, err := io.ReadAll(r.Body)
	var request Request
	if err != nil || json.Unmarshal(body, &request) != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	call, fate, receipt := s.take(serviceOf(r), request)
	pace.Sleep(r.Context(), fate.Delay)
	switch fate.Mishap {
	case None:
		w.WriteHeader(http.StatusCreated)
		_ = json.NewEncoder(w).Encode(receipt)
	case Garbled:
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, `{}`)
	case Hanging:
		<-r.Context().Done()
	case Late:
		<-r.Context().Done()
		s.payLate(call, fate)
	case DropBefore, DropAfter:
		panic(http.ErrAbortHandler)
	default:
		w.WriteHeader(statuses[fate.Mishap])
	}
}

var brokenAnswers = []struct {
	status int
	body   string
}{{503, `[]`}, {404, `[]`}, {200, `null`}, {200, ``}}

func (s *Server) serveLookup(w http.ResponseWriter, r *http.Request) {
	found, broken := s.lookUp(serviceOf(r), r.URL.Query().Get("reference"))
	if broken > 0 {
		answer := brokenAnswers[broken%len(brokenAnswers)]
		w.WriteHeader(answer.status)
		_, _ = io.WriteString(w, answer.body)
		return
	}
	_ = json.NewEncoder(w).Encode(found)
}
