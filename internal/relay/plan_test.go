package relay

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMarkingSentReadsFewRowsOfAFullOutbox(t *testing.T) {
	t.Parallel()
	testenv.WantBoundedReads(t, testenv.Backlog, 100, func(t *testing.T, db *pg.DB, step testenv.Step) {
		for _, n := range []int{1, 3} {
			log, rows := 1+rand.Int64N(math.MaxInt64), make([]*message.Outgoing, 2*n)
			step("opening a log", OpenLog(t.Context(), db, log, 0))
			for i := range rows {
				rows[i] = &message.Outgoing{ID: message.NewMessageID(), Place: message.LogPlace{Log: log, N: int64(i + 1)}}
			}
			step(fmt.Sprint("appending ", n), db.Do(t.Context(), func(b *pg.Batch) { message.Enqueue(b, rows) }))
			_, err := MoveMark(t.Context(), db, MarkMove{Log: log, Positions: slices.Repeat([]int64{1}, n)})
			step(fmt.Sprint("moving the mark by ", n), err)
			_, err = SettleOutgoing(t.Context(), db, pg.ColumnOf(rows[n:], func(o *message.Outgoing) Sent { return Sent{Row: o} }), nil)
			step(fmt.Sprint("marking ", n, " sent"), err)
			step("dropping the log", dropLog(t.Context(), db, log))
		}
	})
}
