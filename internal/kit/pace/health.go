package pace

import (
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/redact"
)

const repeatEvery = 30 * time.Second

// Health is one loop's condition. It is safe for concurrent use.
type Health struct {
	Name   string
	Logger *slog.Logger

	mu            sync.Mutex
	err           error
	since, logged time.Time
}

// Set records the result of the loop's latest step, and returns it.
func (p *Health) Set(err error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if p.err == nil {
		p.since = now
	}
	switch failing := now.Sub(p.since).Round(time.Millisecond); {
	case err != nil && (p.err == nil || now.Sub(p.logged) >= repeatEvery):
		p.logged = now
		p.Logger.Error("semel: "+p.Name+" is failing; trying again", "for", failing, "error", err)
	case err == nil && p.err != nil:
		p.Logger.Info("semel: "+p.Name+" works again", "after", failing)
	}
	p.err = err
	return err
}

// Err is nil while the loop works.
func (p *Health) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		return nil
	}
	return fmt.Errorf("semel: %s: %w", p.Name, redact.Error(p.err))
}
