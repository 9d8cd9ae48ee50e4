package relay_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// lineRelay sends the messages of one ordering key by hand.
type lineRelay struct {
	*relaytest.Rig
	t       *testing.T
	db      *pg.DB
	request relay.OfferRequest
	n       int
}

func newLineRelay(t *testing.T, r *relaytest.Rig, db *pg.DB) *lineRelay {
	return &lineRelay{Rig: r, t: t, db: db, request: relay.OfferRequest{
		Limit: 100, Lease: time.Minute, Cursor: new(pg.Cursor), BundleCursor: new(pg.Cursor), Horizon: time.Second, Floors: new(relay.LineFloors),
	}}
}

// round enqueues some messages, and returns how many it has sent.
func (l *lineRelay) round(messages int) int {
	l.n++
	l.Enqueue(subject, relaytest.Keys(fmt.Sprint(l.n, "-"), messages), outbox.OrderingKey("line"))
	check(l.t, l.request.Floors.Raise(l.t.Context(), l.db))
	offer, err := relay.OfferOutgoing(l.t.Context(), l.db, l.request)
	check(l.t, err)
	check(l.t, offer.Claim(l.t.Context(), time.Minute))
	var sent []relay.Sent
	for _, chain := range offer.Chains {
		for _, row := range chain {
			sent = append(sent, relay.Sent{Row: row, Stream: relaytest.Stream})
			l.request.Floors.Sent(row)
		}
	}
	_, err = relay.SettleOutgoing(l.t.Context(), l.db, sent, nil)
	check(l.t, err)
	return len(sent)
}

func (l *lineRelay) hasFloor() bool { return l.request.Floors.Args()[1] != nil }

func (l *lineRelay) sendUntilThereIsAFloor() {
	testenv.Eventually(l.t, "a floor", func() bool { time.Sleep(100 * time.Millisecond); return l.round(8) > 0 && l.hasFloor() })
}

func TestOldSnapshotDoesNotSlowAnOrderingKey(t *testing.T) {
	r := relaytest.New(t)
	db := behindOldSnapshot(t, r, "relay_outbox", `not_before, consumer, scope, key, hop, parent, subject, envelope, payload, ordering_key`,
		`now(), '', '', '', '', '', '', '', '', 'line'`)
	l := newLineRelay(t, r, db)
	l.sendUntilThereIsAFloor()
	if read := entriesRead(t, r, db, "relay_outbox", func() { l.round(1) }); read >= goneRows/10 {
		t.Errorf("a message took %d entries of the indexes", read)
	}
}

func TestMessageThatIsBelowTheOthersOfItsLineStillHoldsThemUp(t *testing.T) {
	r := relaytest.New(t)
	db, err := pg.New(r.Pool, "")
	check(t, err)
	l := newLineRelay(t, r, db)
	l.sendUntilThereIsAFloor()
	r.Commit(func(tx pgx.Tx) error {
		err := r.Box.Enqueue(t.Context(), tx, subject, "slow", "slow", outbox.OrderingKey("line"), outbox.Delay(time.Hour))
		for start := time.Now(); time.Since(start) < 3500*time.Millisecond; time.Sleep(100 * time.Millisecond) { // Time for three raises.
			l.round(8)
		}
		return err
	})
	if sent := l.round(1); sent > 0 {
		t.Errorf("%d messages overtook one that was slow to commit", sent)
	}
	r.Exec(`UPDATE semel.relay_outbox SET seq = DEFAULT, due_at = now() WHERE key <> 'slow'`)
	r.Exec(`WITH old AS (DELETE FROM semel.relay_outbox WHERE key = 'slow' RETURNING *) INSERT INTO semel.relay_outbox OVERRIDING SYSTEM VALUE
		SELECT (jsonb_populate_record(old, '{"seq": 1, "republished": true}')).* FROM old`)
	if sent := l.round(1); sent > 0 {
		t.Errorf("%d messages overtook one that is to be sent again", sent)
	}
}
