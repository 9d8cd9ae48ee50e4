package provider

import (
	"maps"
	"slices"
	"time"
)

// Payment is a call that the provider has carried out.
type Payment struct {
	Call
	ID int64 // from 1, over all services
	At time.Time
}

// Stats counts what the provider was asked.
type Stats struct {
	Calls map[Mishap]int
	// Of the Lookups, some were Broken, and some Missed a payment that was hidden.
	Lookups, Broken, Missed int
}

// entry is a customer or a reference in the books of one service.
type entry struct{ service, name string }

// record is what the provider knows of a reference.
type record struct {
	receipts       []Receipt
	hiddenUntil    time.Time
	broken, absent bool // what its lookups have met so far
}

// Payments lists the payments, oldest first.
func (s *Server) Payments() []Payment {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.payments)
}

// Calls counts a service's calls for a customer, whatever became of them.
func (s *Server) Calls(service, customer string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[entry{service, customer}]
}

// Stats returns the counts so far.
func (s *Server) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.stats
	stats.Calls = maps.Clone(stats.Calls)
	return stats
}

// take plans a call and pays in one step, so that no lookup comes between the two.
func (s *Server) take(service string, request Request) (call Call, fate Fate, receipt Receipt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	customer := entry{service, request.Customer}
	s.calls[customer]++
	call = Call{request, service, s.calls[customer]}
	fate = s.config.Plan(call)
	s.stats.Calls[fate.Mishap]++
	if fate.Mishap.paysAtOnce() {
		receipt = s.pay(call, fate)
	}
	return call, fate, receipt
}

// payLate waits for the worst moment to pay: just after a lookup has found nothing.
func (s *Server) payLate(call Call, fate Fate) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.recordOf(call.Service, call.Reference)
	for end := time.Now().Add(LateBy); time.Now().Before(end) && !r.absent; {
		s.mu.Unlock()
		time.Sleep(10 * time.Millisecond)
		s.mu.Lock()
	}
	s.pay(call, fate)
}

// pay needs the lock.
func (s *Server) pay(call Call, fate Fate) Receipt {
	r := s.recordOf(call.Service, call.Reference)
	r.hiddenUntil = fate.HiddenUntil
	if !fate.Deduplicate || len(r.receipts) == 0 {
		id := int64(len(s.payments) + 1)
		s.payments, r.receipts = append(s.payments, Payment{call, id, time.Now()}), append(r.receipts, Receipt{id, call.Nth})
	}
	return r.receipts[len(r.receipts)-1]
}

// lookUp numbers the lookups that it breaks from 1, and gives 0 for the others.
func (s *Server) lookUp(service, reference string) (found []Receipt, broken int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stats.Lookups++
	r := s.recordOf(service, reference)
	switch {
	case s.config.BreakFirstLookup && !r.broken:
		r.broken = true
		s.stats.Broken++
		return nil, s.stats.Broken
	case time.Now().Before(r.hiddenUntil):
		r.hiddenUntil = time.Time{}
		s.stats.Missed++
		return []Receipt{}, 0
	}
	r.absent = len(r.receipts) == 0
	return append([]Receipt{}, r.receipts...), 0
}

// recordOf needs the lock.
func (s *Server) recordOf(service, reference string) *record {
	key := entry{service, reference}
	if s.records[key] == nil {
		s.records[key] = &record{}
	}
	return s.records[key]
}
