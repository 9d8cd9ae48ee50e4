package relay_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// goneRows is so many that a cursor rests for a minute after reading them.
const goneRows = 60_000

// behindOldSnapshot leaves rows in a table that are gone, and that nothing can remove.
// Their due times lie before now and after. It returns a DB with one connection.
func behindOldSnapshot(t *testing.T, r *relaytest.Rig, table, columns, values string) *pg.DB {
	t.Helper()
	old, err := r.Pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	check(t, err)
	t.Cleanup(func() { _ = old.Rollback(context.Background()) })
	_, err = old.Exec(t.Context(), `SELECT 1`)
	check(t, err)
	r.Exec(fmt.Sprintf(`INSERT INTO semel.%s (id, due_at, %s) SELECT gen_random_uuid(),
		now() + CASE WHEN n > 0 THEN interval '-2 hours' ELSE interval '1 hour' END, %s FROM generate_series(-1000, %d) n`, table, columns, values, goneRows))
	r.Exec(`DELETE FROM semel.` + table)
	r.Exec(`ANALYZE semel.` + table)

	config := r.Pool.Config()
	config.MaxConns = 1
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	check(t, err)
	t.Cleanup(pool.Close)
	db, err := pg.New(pool, "")
	check(t, err)
	return db
}

// entriesRead counts the entries of a table's indexes that work has its session read.
func entriesRead(t *testing.T, r *relaytest.Rig, db *pg.DB, table string, work func()) int {
	t.Helper()
	total := func() int {
		// A session reports its counters when it ends.
		var pid int
		check(t, db.Pool().QueryRow(t.Context(), `SELECT pg_backend_pid()`).Scan(&pid))
		db.Pool().Reset()
		testenv.Eventually(t, "the session to end", func() bool { return r.Count(`SELECT count(*) FROM pg_stat_activity WHERE pid = $1`, pid) == 0 })
		return r.Count(`SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = $1`, table)
	}
	var before int
	testenv.Eventually(t, "the first poll to be counted", func() bool { before = total(); return before >= goneRows })
	work()
	return total() - before
}

func TestOldSnapshotDoesNotSlowTheRelay(t *testing.T) {
	r := relaytest.New(t)
	db := behindOldSnapshot(t, r, "relay_outbox", `not_before, consumer, scope, key, hop, parent, subject, envelope, payload`,
		`now(), '', '', '', '', '', '', '', ''`)
	request := relay.OfferRequest{Limit: 100, Lease: time.Minute, Cursor: new(pg.Cursor), Floors: new(relay.LineFloors), Horizon: time.Second}
	relay := func() (sent []relay.Sent) {
		offer, err := relay.OfferOutgoing(t.Context(), db, request)
		check(t, err)
		check(t, offer.Claim(t.Context(), time.Minute))
		for _, chain := range offer.Chains {
			sent = append(sent, relay.Sent{Row: chain[0], Stream: relaytest.Stream})
		}
		_, err = relay.SettleOutgoing(t.Context(), db, sent, nil)
		check(t, err)
		return sent
	}
	relay()
	read := entriesRead(t, r, db, "relay_outbox", func() {
		for round := range 3 {
			r.Enqueue(subject, relaytest.Keys(fmt.Sprint(round, "-"), 5))
			if sent := relay(); len(sent) != 5 {
				t.Errorf("%d messages were sent", len(sent))
			}
		}
	})
	if read >= 1000 {
		t.Errorf("15 messages took %d entries of the indexes", read)
	}
}

func TestMessageThatCommitsBehindTheCursorIsSent(t *testing.T) {
	r := relaytest.New(t)
	r.Relay(outbox.RelayConfig{})
	r.Enqueue(subject, []string{"first"})
	r.Sent("first")
	r.Commit(func(tx pgx.Tx) error {
		check(t, r.Box.Enqueue(t.Context(), tx, subject, "slow", "slow"))
		_, err := tx.Exec(t.Context(), `UPDATE semel.relay_outbox SET due_at = now() - interval '1 hour'`)
		return err
	})
	r.Sent("slow")
}
