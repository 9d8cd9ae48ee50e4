package dedupe_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/migrations"
)

func TestTwentyCopiesEnterOnceAndShareTheResult(t *testing.T) {
	r := newRig(t)
	for i, level := range levels {
		inboxes := []*dedupe.Inbox{r.inbox(dedupe.Config{Isolation: level}), r.inbox(dedupe.Config{Isolation: level, Pool: testenv.Pool(t, r.DatabaseURL)})}
		var entries atomic.Int32
		var copies sync.WaitGroup
		barrier, release := make(chan struct{}), make(chan struct{})
		for n := range 20 {
			copies.Go(func() {
				<-barrier
				id, err := dedupe.Do(r.key(string(level)), inboxes[n%2], content, func(ctx context.Context, tx pgx.Tx) (int, error) {
					entries.Add(1)
					<-release
					var got string
					if err := tx.QueryRow(ctx, `SHOW transaction_isolation`).Scan(&got); err != nil || got != string(level) {
						t.Errorf("the level is %q, want %q: %v", got, level, err)
					}
					return place(ctx, tx)
				})
				if err != nil || id != i+1 {
					t.Errorf("%s: got %d, %v, want %d", level, id, err, i+1)
				}
			})
		}
		close(barrier)
		r.awaitWaiter()
		close(release)
		copies.Wait()
		if n := entries.Load(); n != 1 {
			t.Errorf("%s: the function was entered %d times", level, n)
		}
	}
	r.wantOrders(len(levels))
}

func (r *rig) awaitWaiter() {
	r.t.Helper()
	conn, err := pgx.Connect(r.t.Context(), r.DatabaseURL) // The pool may be full of waiters.
	r.check(err)
	defer conn.Close(r.t.Context())
	testenv.Eventually(r.t, "a copy to wait for the key", func() (waits bool) {
		r.check(conn.QueryRow(r.t.Context(),
			`SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'`).Scan(&waits))
		return waits
	})
}

func TestFailureStoresNothingAndFreesTheKey(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE TABLE now (n int UNIQUE); CREATE TABLE later (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	inbox, ctx := r.inbox(dedupe.Config{}), r.key("k")
	exec := func(sql string) func(pgx.Tx) (float64, error) {
		return func(tx pgx.Tx) (float64, error) { _, err := tx.Exec(ctx, sql); return 0, err }
	}
	for _, c := range []struct {
		cause string
		then  func(pgx.Tx) (float64, error)
	}{
		{"declined", func(pgx.Tx) (float64, error) { return 1, errors.New("declined") }},
		{"for good", func(pgx.Tx) (float64, error) { return 1, semel.Permanent(errors.New("for good")) }},
		{"panic: oops", func(pgx.Tx) (float64, error) { panic("oops") }},
		{"encode the result", func(pgx.Tx) (float64, error) { return math.NaN(), nil }},
		{"23505", exec(`INSERT INTO now VALUES (1), (1)`)},
		{"23505", exec(`INSERT INTO later VALUES (1), (1)`)},
		{"did not return its error", func(tx pgx.Tx) (float64, error) { _, _ = tx.Exec(ctx, `SELECT 1/0`); return 1, nil }},
		{"semel", func(tx pgx.Tx) (float64, error) { return 1, tx.Commit(ctx) }},
	} {
		got, err := dedupe.Do(ctx, inbox, other, func(ctx context.Context, tx pgx.Tx) (float64, error) {
			_, err := place(ctx, tx)
			r.check(err)
			return c.then(tx)
		})
		if got != 0 || err == nil || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("got %v, %v, want an error about %s", got, err, c.cause)
		}
	}
	r.wantOrders(0)
	_, err := dedupe.Do(ctx, inbox, content, place)
	r.check(err)
	r.wantOrders(1)
}

func TestCommitOfUnknownFateAppliesOnce(t *testing.T) {
	t.Parallel()
	for name, arm := range map[string]func(*wirefault.Postgres, wirefault.Match) wirefault.CommitFault{
		"lost reply": (*wirefault.Postgres).DropCommitReply, "delayed": (*wirefault.Postgres).HoldCommit,
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			proxy, err := wirefault.StartPostgres(r.DatabaseURL)
			r.check(err)
			t.Cleanup(proxy.Close)
			fault := arm(proxy, wirefault.Match{Marker: "INSERT INTO orders", Times: 1})
			inbox := r.inbox(dedupe.Config{Pool: testenv.Pool(t, proxy.URL())})
			done := make(chan int, 1)
			go func() {
				id, err := dedupe.Do(r.key("k"), inbox, content, place)
				if err != nil {
					t.Error(err)
				}
				done <- id
			}()
			if testenv.Receive(t, "the fault", fault.Hit()); name == "delayed" {
				r.awaitWaiter() // The retry has begun.
				fault.Release()
			}
			if id := testenv.Receive(t, "Do", done); id != 1 {
				t.Errorf("got order %d, want the first", id)
			}
			r.wantOrders(1)
		})
	}
}

func TestSerialisationFailureIsRerun(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE TABLE stock AS SELECT 0 AS n`)
	runs := 0
	got, err := dedupe.Do(r.key("k"), r.inbox(dedupe.Config{Isolation: pgx.RepeatableRead}), content, func(ctx context.Context, tx pgx.Tx) (n int, err error) {
		if runs++; runs == 1 {
			r.Exec(`UPDATE stock SET n = n + 10`)
		}
		err = tx.QueryRow(ctx, `UPDATE stock SET n = n + 1 RETURNING n`).Scan(&n)
		return n, err
	})
	if got != 11 || err != nil || runs != 2 {
		t.Errorf("got %d, %v after %d runs, want 11 after 2", got, err, runs)
	}
}

func TestFrozenCallFreesItsKey(t *testing.T) {
	r := newRig(t)
	entered, thawed, done := make(chan struct{}), make(chan struct{}), make(chan struct{})
	enter := sync.OnceFunc(func() { close(entered) })
	go func() {
		defer close(done)
		// It either fails or, run again, is a duplicate.
		_, _ = dedupe.Do(r.key("k"), r.inbox(dedupe.Config{IdleTimeout: time.Second}), content, func(ctx context.Context, tx pgx.Tx) (int, error) {
			id, err := place(ctx, tx)
			enter()
			<-thawed
			return id, err
		})
	}()
	testenv.Receive(t, "the first call", entered)
	id, err := dedupe.Do(r.key("k"), r.inbox(dedupe.Config{}), content, place)
	close(thawed)
	testenv.Receive(t, "the first call's end", done)
	r.check(err)
	if r.wantOrders(1); r.Count(`SELECT id FROM orders`) != id {
		t.Error("the frozen call's write stands")
	}
}

func TestReusedKeyIsAConflict(t *testing.T) {
	r := newRig(t)
	inbox, ctx := r.inbox(dedupe.Config{}), r.key("k")
	for _, c := range []struct {
		fingerprint dedupe.Fingerprint
		id          int
		err         error
	}{
		{content, 1, nil},
		{other, 0, semel.ErrConflict},
		{dedupe.FingerprintOf("tasks.refund", []byte(`{"cents":100}`)), 0, semel.ErrConflict},
		{dedupe.FingerprintOf("tasks.place", []byte(` { "cents": 1.0e2 } `)), 1, nil},
		{dedupe.Fingerprint{}, 1, nil},
	} {
		if id, err := dedupe.Do(ctx, inbox, c.fingerprint, place); id != c.id || !errors.Is(err, c.err) {
			t.Errorf("%s: got %d, %v, want %d, %v", c.fingerprint, id, err, c.id, c.err)
		}
	}
	r.wantOrders(1)
}

func TestEachPartOfTheIdentityKeepsKeysApart(t *testing.T) {
	r := newRig(t)
	r.check(migrations.Up(t.Context(), r.Pool, "second"))
	cases := []struct {
		cfg dedupe.Config
		id  semel.Identity
	}{
		{id: semel.Identity{Key: "ab"}}, {id: semel.Identity{Key: "AB"}}, {id: semel.Identity{Key: "ab "}},
		{id: semel.Identity{Key: "ab", Scope: "a"}}, {id: semel.Identity{Key: "b", Scope: "a"}}, {id: semel.Identity{Key: "ab", Hop: "a"}},
		{id: semel.Identity{Key: `'); DROP TABLE orders; --`}},
		{dedupe.Config{Name: "billing"}, semel.Identity{Key: "ab"}}, {dedupe.Config{Schema: "second"}, semel.Identity{Key: "ab"}},
	}
	for range 2 {
		for i, c := range cases {
			if id, err := dedupe.Do(semel.NewContext(t.Context(), c.id), r.inbox(c.cfg), content, place); id != i+1 || err != nil {
				t.Errorf("%+v: got %d, %v, want %d", c.id, id, err, i+1)
			}
		}
	}
}

func TestResultIsKeptWholeUpToTheLimit(t *testing.T) {
	r := newRig(t)
	inbox := r.inbox(dedupe.Config{})
	do := func(key string, result []byte) ([]byte, error) {
		return dedupe.Do(r.key(key), inbox, content, func(context.Context, pgx.Tx) ([]byte, error) { return result, nil })
	}
	largest := bytes.Repeat([]byte{0, 0xff}, 4<<20)
	if _, err := do("k", append(largest, 0)); err == nil || !strings.Contains(err.Error(), "limit") {
		t.Errorf("got %v, want an error about the limit", err)
	}
	for _, result := range [][]byte{largest, nil} {
		if got, err := do("k", result); err != nil || !bytes.Equal(got, largest) {
			t.Errorf("got %d bytes, %v", len(got), err)
		}
	}
	if _, err := dedupe.Do(r.key("k"), inbox, content, place); err == nil || !strings.Contains(err.Error(), "does not decode") {
		t.Errorf("got %v for a result of another type", err)
	}
	r.wantOrders(0)
}

func TestBadKeyOrSchemaRunsNothing(t *testing.T) {
	r := newRig(t)
	inbox := r.inbox(dedupe.Config{})
	for key, want := range map[string]error{"": semel.ErrNoKey, " ": semel.ErrInvalidKey, "a\x00": semel.ErrInvalidKey, strings.Repeat("k", 256): semel.ErrInvalidKey} {
		_, err := dedupe.Do(r.key(key), inbox, content, place)
		fresh, claimErr := r.claimAndPlace(r.key(key), inbox, "", content)
		if !errors.Is(err, want) || !errors.Is(claimErr, want) || fresh {
			t.Errorf("key %q: got %v and %v, want %v", key, err, claimErr, want)
		}
	}
	unmigrated := r.inbox(dedupe.Config{Schema: "nowhere"})
	_, err := dedupe.Do(r.key("k"), unmigrated, content, place)
	_, claimErr := r.claimAndPlace(r.key("k"), unmigrated, "", content)
	for _, err := range []error{err, claimErr} {
		if pg.Code(err) == "" || !strings.Contains(err.Error(), "migrations.Up") {
			t.Errorf("got %v, want Postgres's error and the remedy", err)
		}
	}
	r.wantOrders(0)
}

func TestKeysArePurgedWhileTheInboxIsInUse(t *testing.T) {
	r := newRig(t)
	inbox := r.inbox(dedupe.Config{Retention: time.Hour})
	for _, key := range []string{"old", "seen again", "recent"} {
		_, err := dedupe.Do(r.key(key), inbox, content, place)
		r.check(err)
	}
	_, err := dedupe.Do(r.key("old"), r.inbox(dedupe.Config{Name: "billing"}), content, place)
	r.check(err)
	r.Exec(`UPDATE semel.task_keys SET last_seen = now() - interval '59 min' WHERE key = 'seen again'`)
	_, err = dedupe.Do(r.key("seen again"), inbox, content, place)
	r.check(err)
	r.Exec(`UPDATE semel.task_keys SET last_seen = last_seen - CASE key WHEN 'old' THEN interval '2 h' ELSE interval '30 min' END`)

	restarted := r.inbox(dedupe.Config{Retention: time.Hour})
	testenv.Eventually(t, "the purge", func() bool {
		_, err := r.claimAndPlace(r.key("traffic"), restarted, "", content)
		r.check(err)
		return r.Count(`SELECT count(*) FROM semel.task_keys WHERE key = 'old' AND consumer = 'orders'`) == 0
	})
	const want = "billing/old orders/recent orders/seen again orders/traffic"
	if got := testenv.Value[string](r.Env, `SELECT string_agg(consumer || '/' || key, ' ' ORDER BY consumer, key) FROM semel.task_keys`); got != want {
		t.Errorf("kept %q, want %q", got, want)
	}
	if fresh, err := r.claimAndPlace(r.key("old"), restarted, "", other); !fresh || err != nil {
		t.Errorf("a purged key gave %v, %v", fresh, err)
	}
}
