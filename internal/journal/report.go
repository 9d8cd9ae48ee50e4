package journal

import (
	"context"
	"fmt"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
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

// Report tells of a slip that a working program may have, and so must be able to
// live with. It is logged once for each topic, which is a type or a name. A strict
// ledger also refuses it, by the permanent error that Report then returns. The
// problem's text must hold no payload.
func (l *Ledger) Report(ctx context.Context, topic string, problem error) error {
	l.warn(ctx, topic, problem)
	if l.Strict {
		return semel.Permanent(fmt.Errorf("semel: refused by Config.Strict: %w", problem))
	}
	return nil
}

func (l *Ledger) warn(ctx context.Context, topic string, problem error) {
	if l.reported.isNew(topic) {
		l.Logger.Warn("semel: a handler has a slip; this is logged once", "key", semel.FromContext(ctx).Key, "problem", problem)
		probe.Report(ctx, problem)
	}
}
