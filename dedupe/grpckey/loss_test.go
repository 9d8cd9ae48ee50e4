package grpckey_test

import (
	"context"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/semel/semel/dedupe/grpckey"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestNoCallIsMadeWhileALossOfCommitsWaitsForAnOperator(t *testing.T) {
	t.Parallel()
	var charges atomic.Int32
	charge := effect.Effect[int, int32]{Name: "charge", Call: func(context.Context, string, int) (int32, error) { return charges.Add(1), nil }}
	s := serve(t, grpckey.Config{}, func(ctx context.Context, req *structpb.Struct) (string, error) {
		if _, err := charge.Do(ctx, "card", 100); err != nil {
			return "", err
		}
		return placed(ctx, req)
	})
	must(s.pool.Exec(t.Context(), `INSERT INTO semel.recovery_losses (consumer, broker_time, acked_through) VALUES ('shop', now(), 0)`))
	s.place("k", `{}`).is(t, codes.Unavailable, "UNAVAILABLE")
	if s.expect(1, 0); charges.Load() != 0 {
		t.Fatal("the card was charged during the alarm")
	}

	must(s.pool.Exec(t.Context(), `UPDATE semel.recovery_losses SET recovered_at = now()`))
	s.pool.Reset() // The record is read again for a new session, and otherwise after a second.
	testenv.Eventually(t, "the call goes through", func() bool { return s.place("k", `{}`).err == nil })
	if charges.Load() != 1 {
		t.Errorf("%d charges, want 1", charges.Load())
	}
}
