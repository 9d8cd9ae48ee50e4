package dedupe_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestCallersDeadlineLeavesTheIdleConnectionsOpen(t *testing.T) {
	r := newRig(t)
	inbox := r.inbox(dedupe.Config{})
	holder, err := r.Pool.Begin(t.Context())
	r.check(err)
	defer func() { r.check(holder.Rollback(t.Context())) }()
	_, err = inbox.Claim(r.key("busy"), holder, dedupe.Fingerprint{})
	r.check(err)
	var idle []*pgxpool.Conn
	var pids []uint32
	for range 8 {
		conn, err := r.Pool.Acquire(t.Context())
		r.check(err)
		idle, pids = append(idle, conn), append(pids, conn.Conn().PgConn().PID())
	}
	for _, conn := range idle {
		conn.Release()
	}

	ctx, cancel := context.WithTimeout(r.key("busy"), 100*time.Millisecond)
	defer cancel()
	if _, err := dedupe.Do(ctx, inbox, dedupe.Fingerprint{}, place); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v, want the deadline", err)
	}
	testenv.Eventually(t, "the connections to be back", func() bool { return r.Pool.Stat().AcquiredConns() == 1 })
	if open := r.Count(`SELECT count(*) FROM pg_stat_activity WHERE pid = ANY ($1)`, pids); open < 7 { // The deadline cuts off one.
		t.Errorf("%d of 8 connections are still open", open)
	}
}
