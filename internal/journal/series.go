package journal

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/pg"
)

// series numbers the equal calls that a loop makes, where no code of the user's names each.
type series struct {
	mu    sync.Mutex
	taken map[seriesKey]*numbers
}

// seriesKey has the frame, since a memo that is replayed does not take the steps inside it.
type seriesKey struct {
	id     semel.Identity
	name   string
	within pg.ID
}

type numbers struct {
	last int
	// free is those that were given back, in order.
	free []int
}

// take returns the lowest number that the series has not used, from 1.
func (s *series) take(ctx context.Context, name string) (n int, giveBack func()) {
	key := seriesKey{semel.FromContext(ctx), name, frameOf(ctx).place()}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.taken == nil {
		s.taken = map[seriesKey]*numbers{}
	}
	if s.taken[key] == nil {
		s.taken[key] = new(numbers)
	}
	all := s.taken[key]
	if len(all.free) > 0 {
		n, all.free = all.free[0], all.free[1:]
	} else {
		all.last++
		n = all.last
	}
	return n, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		all.free = append(all.free, n)
		slices.Sort(all.free)
	}
}

// ToolLabel returns the label of the next call of a tool with these arguments. Call
// giveBack if the call fails, so that the next is another try of it.
func (r *Run) ToolLabel(ctx context.Context, tool string, fingerprint []byte) (label string, giveBack func()) {
	n, giveBack := r.series.take(ctx, "tool\n"+tool+"\n"+string(fingerprint))
	parts := append(pg.ColumnOf(enclosing(ctx), pg.ID.String), string(fingerprint))
	if hop := semel.FromContext(ctx).Hop; hop != "" { // Hops share their calls, and each counts from one.
		parts = append(parts, hop)
	}
	return fmt.Sprintf("%.16s #%d", digest.Hex("semel/tool/v1", parts...), n), giveBack
}
