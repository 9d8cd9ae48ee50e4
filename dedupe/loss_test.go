package dedupe_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/testing/testenv"
)

// Do's function has no journal, so it can make a call only through a ledger.
func TestDoMakesNoCallWhileALossOfCommitsWaitsForAnOperator(t *testing.T) {
	r := newRig(t)
	inbox := r.inbox(dedupe.Config{})
	ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "payments", Logger: testenv.Logger(t)})
	r.check(err)
	var charges atomic.Int32
	charge := effect.Effect[int, int32]{Name: "charge", Call: func(context.Context, string, int) (int32, error) { return charges.Add(1), nil }}
	order := func() error {
		_, err := dedupe.Do(r.key("k"), inbox, content, func(ctx context.Context, tx pgx.Tx) (int, error) {
			if _, err := charge.Do(ledger.Context(ctx), "card", 100); err != nil {
				return 0, err
			}
			return place(ctx, tx)
		})
		return err
	}

	r.Exec(`INSERT INTO semel.recovery_losses (consumer, broker_time, acked_through) VALUES ('shop', now(), 0)`)
	if err := order(); !errors.Is(err, journal.ErrCallsStopped) || charges.Load() != 0 {
		t.Fatalf("during the alarm, Do returned %v after %d charges", err, charges.Load())
	}
	r.wantOrders(0)

	r.Exec(`UPDATE semel.recovery_losses SET recovered_at = now()`)
	r.Pool.Reset() // The record is read again for a new session, and otherwise after a second.
	testenv.Eventually(t, "the order is placed", func() bool { return order() == nil })
	if r.wantOrders(1); charges.Load() != 1 {
		t.Errorf("%d charges, want 1", charges.Load())
	}
}
