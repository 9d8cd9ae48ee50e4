package journal

import (
	"context"
	"sync"

	"github.com/semel/semel"
)

// maxTopics bounds the memory and the log of a program whose names have no bound.
const maxTopics = 1000

type reportedTopics struct {
	mu   sync.Mutex
	seen map[string]bool
}

func (t *reportedTopics) isNew(topic string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.seen[topic] || len(t.seen) == maxTopics {
		return false
	}
	if t.seen == nil {
		t.seen = map[string]bool{}
	}
	t.seen[topic] = true
	return true
}

// warn logs a problem once for each topic. Its text must hold no payload.
func (l *Ledger) warn(ctx context.Context, topic string, problem error) {
	if l.reported.isNew(topic) {
		l.Logger.Warn("semel: a guard is not whole; this is logged once", "key", semel.FromContext(ctx).Key, "problem", problem)
	}
}
