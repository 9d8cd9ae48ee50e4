package journal

import (
	"testing"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestLinesReadFewRowsOfALongOne(t *testing.T) {
	t.Parallel()
	const fill = testenv.Backlog + `;
		INSERT INTO semel.task_consumers (name, stream, durable, retention) VALUES ('shop', '', '', '1 day');
		UPDATE semel.task_pending SET reason = 'limited', line = '{model,""}', stored_at = clock_timestamp() WHERE key < 'old-5'`
	testenv.WantBoundedReads(t, fill, 100, func(t *testing.T, db *pg.DB, step testenv.Step) {
		request := TurnRequest{
			LimitID: LimitID{Name: "model"}, Spacing: time.Millisecond, AtOnce: 3, Permit: pg.NewToken(), Lease: time.Minute, Patience: time.Second,
			Task: pg.NewToken(), Consumer: "shop", StoredAt: time.Now().Add(time.Hour),
		}
		_, err := takeTurn(t.Context(), db, request)
		step("asking", err)
		_, err = endTurn(t.Context(), db, mover{consumer: "shop"}, request.LimitID, request.Permit, 0)
		step("freeing a permit", err)
		_, _, err = moveLines(t.Context(), db, mover{consumer: "shop"})
		step("moving all lines", err)
	})
}
