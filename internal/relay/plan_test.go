package relay

import (
	"fmt"
	"testing"
	"time"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMarkingSentReadsFewRowsOfAFullOutbox(t *testing.T) {
	t.Parallel()
	testenv.WantBoundedReads(t, testenv.Backlog, 100, func(t *testing.T, db *pg.DB, step testenv.Step) {
		for _, n := range []int{1, 3, 10} { // Ten make a bundle.
			rows, token := make([]*message.Outgoing, n), pg.NewToken()
			for i := range rows {
				rows[i] = &message.Outgoing{ID: message.NewMessageID(), Token: token}
			}
			message.BundleUp(rows)
			step(fmt.Sprint("enqueuing ", n), db.Do(t.Context(), func(b *pg.Batch) { message.Enqueue(b, rows, time.Minute) }))
			_, err := SettleOutgoing(t.Context(), db, pg.ColumnOf(rows, func(o *message.Outgoing) Sent { return Sent{Row: o} }), nil)
			step(fmt.Sprint("marking ", n, " sent"), err)
		}
	})
}
