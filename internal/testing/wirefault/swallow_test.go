package wirefault_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

// unanswered requires that a statement runs into its deadline.
func unanswered(t *testing.T, conn *pgx.Conn, sql string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, err := conn.Exec(ctx, sql); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("%s ended with %v", sql, err)
	}
}

func isTrue(t *testing.T, conn *pgx.Conn, condition string) (yes bool) {
	t.Helper()
	must(t, conn.QueryRow(t.Context(), "SELECT "+condition).Scan(&yes))
	return yes
}

func TestAForgottenConnectionKeepsItsLocksUntilTheFaultStops(t *testing.T) {
	t.Parallel()
	proxy, url := plainProxy(t)
	forgotten := connect(t, url)
	equal(t, "the lock is taken", isTrue(t, forgotten, "pg_try_advisory_lock(1)"), true)

	fault := proxy.Forget()
	unanswered(t, forgotten, "CREATE TABLE lost ()")
	_ = forgotten.Close(t.Context())
	fresh := connect(t, url)
	equal(t, "the lock is free", isTrue(t, fresh, "pg_try_advisory_lock(1)"), false)
	equal(t, "connections struck", fault.Fired(), 1)

	fault.Stop()
	testenv.Eventually(t, "the lock to be free", func() bool { return isTrue(t, fresh, "pg_try_advisory_lock(1)") })
	equal(t, "the statement was lost", isTrue(t, fresh, "to_regclass('lost') IS NULL"), true)
}

func TestAOneWayCutLetsTheOtherWayThrough(t *testing.T) {
	t.Parallel()
	for lost, arrives := range map[wirefault.Direction]bool{wirefault.ToServer: false, wirefault.ToClient: true} {
		proxy, url := plainProxy(t)
		used, idle := connect(t, url), connect(t, url)

		fault := proxy.CutOneWay(lost)
		unanswered(t, used, "CREATE TABLE sent ()")
		dialing, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		_, err := pgx.Connect(dialing, url)
		cancel()
		equal(t, "a new connection times out", errors.Is(err, context.DeadlineExceeded), true)

		fault.Stop()
		testenv.Eventually(t, "the statement's fate", func() bool { return isTrue(t, idle, "to_regclass('sent') IS NOT NULL") == arrives })
	}
}
