package engine

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
)

// keeper renews all of an engine's leases in one statement. Its goroutine runs
// only while there are some.
type keeper struct {
	mu     sync.Mutex
	leases map[store.Lease]*kept
	stop   context.CancelFunc
}

type kept struct {
	lose      context.CancelCauseFunc
	confirmed time.Time
}

// keep renews a lease until release. The context ends if the lease is lost.
func (e *Engine) keep(ctx context.Context, lease store.Lease) (held context.Context, release func()) {
	held, lose := context.WithCancelCause(ctx)
	k := &e.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.leases) == 0 {
		var renewing context.Context
		renewing, k.stop = context.WithCancel(context.Background())
		k.leases = map[store.Lease]*kept{}
		go func() {
			for pace.Sleep(renewing, e.Lease/4) {
				e.renew()
			}
		}()
	}
	k.leases[lease] = &kept{lose: lose, confirmed: time.Now()}
	return held, func() {
		lose(nil)
		k.mu.Lock()
		defer k.mu.Unlock()
		if delete(k.leases, lease); len(k.leases) == 0 {
			k.stop()
		}
	}
}

func (e *Engine) renew() {
	k := &e.keeper
	k.mu.Lock()
	leases := slices.Collect(maps.Keys(k.leases))
	k.mu.Unlock()

	asked := time.Now()
	ctx, cancel := context.WithTimeout(context.Background(), max(e.Lease/2, time.Second))
	defer cancel()
	lost, err := e.Store.Renew(ctx, leases, e.Lease)

	k.mu.Lock()
	defer k.mu.Unlock()
	for _, lease := range leases {
		switch l := k.leases[lease]; {
		case l == nil:
		case lost[lease], err != nil && time.Since(l.confirmed) > e.Lease:
			l.lose(ErrLeaseLost)
		case err == nil:
			l.confirmed = asked
		}
	}
}
