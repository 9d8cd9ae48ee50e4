package semeltest

import "sync"

// slipLog collects what the workers report of their handlers: the slips that
// consumer.Config.Strict would refuse.
type slipLog struct {
	mu    sync.Mutex
	slips []error
}

func (l *slipLog) add(slip error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.slips = append(l.slips, slip)
}

func (l *slipLog) take() (slips []error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	slips, l.slips = l.slips, nil
	return slips
}

// reportSlips fails the test once for each.
func (e *Env) reportSlips(round string) {
	e.t.Helper()
	for _, slip := range e.slips.take() {
		if !e.reported[slip.Error()] {
			e.reported[slip.Error()] = true
			e.t.Errorf("semeltest: %s: slip: %v", round, slip)
		}
	}
}
