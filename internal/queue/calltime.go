package queue

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/task"
)

const (
	// leastBatches is how many batches of one handler run at once while its calls
	// are quick. More would only make them smaller.
	leastBatches = 3
	// callsApart is how often the groups of one handler should finish a call
	// between them, which is about as often as a processor can.
	callsApart = 75 * time.Microsecond
)

// callTime estimates how long a call of a group's handler waits for Postgres. A
// group makes its calls one after another, so the slower they are, the more groups
// must run at once.
//
// It follows the quickest twentieth of the calls. An average would also rise when
// the processors are busy, where more groups do not help.
type callTime struct{ nanoseconds atomic.Int64 }

// watch times the handler's calls from now on.
func (c *callTime) watch(h *task.Handler) {
	call := h.Short
	h.Short = func(ctx context.Context, tx pgx.Tx, run *task.Run) error {
		start := time.Now()
		err := call(ctx, tx, run)
		c.observe(time.Since(start))
		return err
	}
}

// observe takes a small step up or a large step down, which cancel out where one
// call in twenty is quicker. An update that is lost to another does no harm.
func (c *callTime) observe(took time.Duration) {
	estimate := max(time.Duration(c.nanoseconds.Load()), callsApart)
	if took > estimate {
		estimate += estimate / 25
	} else {
		estimate /= 2
	}
	c.nanoseconds.Store(int64(estimate))
}

func (c *callTime) batchesAtOnce() int {
	const most = 64
	return min(max(int(time.Duration(c.nanoseconds.Load())/callsApart), leastBatches), most)
}
