package parkedcases

import (
	"context"
	"strconv"
	"time"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/kit/pace"
)

// runIntoPause pauses the case's consumer, and makes memos until its worker heeds that.
func (c *Case) runIntoPause(ctx context.Context) error {
	_, err := c.lab.Pool.Exec(ctx, `INSERT INTO semel.task_pauses VALUES ('consumer', $1, '', '', 'lab', '')`, c.Reason)
	for n := 0; err == nil && pace.Sleep(ctx, 100*time.Millisecond); n++ {
		_, err = effect.Memo(ctx, strconv.Itoa(n), func(context.Context) (int, error) { return n, nil })
	}
	return err
}
