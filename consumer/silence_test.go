//go:build deployment

package consumer_test

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

// These tests wait out the bound on a round trip to Postgres, which is at least 10 s.

func TestTaskWhoseCommitNeverArrivesIsRunAgain(t *testing.T) {
	r := newRig(t)
	proxy, proxied := r.postgresProxy()
	fault := proxy.HoldCommit(wirefault.Match{Marker: "stranded", Times: 1})
	r.order("o0", "o1", "stranded", "o3")
	r.run(each.handle(r.worker(proxied, leaseOf(time.Second)), place))
	testenv.Receive(t, "the commit is held", fault.Hit())
	r.wantOnce(4)
	wantEqual(t, "late commits", fault.Committed(), 0)
}

func TestLargePoolOfForgottenConnectionsCostsOneWait(t *testing.T) {
	const size = 60
	r := newRig(t)
	proxy, _ := r.postgresProxy()
	config, err := pgxpool.ParseConfig(proxy.URL())
	must(t, err)
	config.MaxConns = size
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	t.Cleanup(pool.Close)
	w := each.handle(r.worker(leaseOf(time.Second), func(cfg *consumer.Config) { cfg.Pool = pool }), place)
	r.run(w)
	r.waitHealthy(w)
	// The application's busy hour has left the pool full.
	var held []*pgxpool.Conn
	for range size {
		conn, err := pool.Acquire(r.ctx())
		must(t, err)
		held = append(held, conn)
	}
	for _, conn := range held {
		conn.Release()
	}

	forgotten := proxy.Forget()
	defer forgotten.Stop()
	r.order(orderIDs(4)...)
	r.wantOnce(4)
}
