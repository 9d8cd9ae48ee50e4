//go:build slow || deployment

package consumer_test

import (
	"testing"
	"time"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestPostgresOutageSpendsNothingAndDoesNotSpin(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		proxy, proxied := r.postgresProxy()
		g := newGate()
		w := m.handle(r.worker(proxied, attemptsOf(1), leaseOf(2*time.Second), concurrencyOf(4)), placeThen(g.pass))
		r.run(w)
		r.order("running")
		g.waitEntered(t, 1)
		cut := proxy.Cut()
		g.open()
		r.order(orderIDs(20)...)
		r.waitUnhealthy(w, "Postgres")

		// The tasks that were under way try a few times each. A spin would never calm down.
		testenv.Eventually(t, "two seconds pass with few connections", func() bool {
			before := proxy.Stats().Accepted
			time.Sleep(2 * time.Second)
			return proxy.Stats().Accepted-before <= 12
		})
		wantError(t, w.Health(), "Postgres")
		cut.Stop()
		r.wantOnce(21)
		r.wantNoAttemptSpent()
		r.waitHealthy(w)
	}, everyShortMode...)
}

func TestPostgresThatTakesNoWritesIsAnOutage(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE SQLSTATE ''53100''; END';
		CREATE TRIGGER refuse BEFORE INSERT ON semel.task_keys EXECUTE FUNCTION refuse()`)
	r.order(orderIDs(3)...)
	stop := r.run(each.handle(r.worker(attemptsOf(1), leaseOf(100*time.Millisecond)), place))
	r.waitDelivered(15)
	stop() // The tasks take leases now, and so short a one could lapse and count as a crash.
	r.Exec(`DROP TRIGGER refuse ON semel.task_keys`)
	r.run(each.handle(r.worker(attemptsOf(1)), place))
	r.wantOnce(3)
	r.wantNoAttemptSpent()
}

func TestPostgresCrashUnderLoadLosesAndDoublesNothing(t *testing.T) {
	t.Parallel()
	env := testenv.NewPrivate(t)
	must(t, migrations.Up(t.Context(), env.Pool, ""))
	r := rigOn(t, env)
	g := newGate()
	for _, m := range []mode{each, group, batch} {
		w := m.handle(r.worker(attemptsOf(1), leaseOf(time.Second), concurrencyOf(2)), placeThen(only("o20", g.pass)))
		r.run(w)
		r.waitHealthy(w)
	}
	r.order(orderIDs(40)...)
	g.waitEntered(t, 1)
	must(t, r.Postgres.Crash())
	g.open()
	r.order(orderIDs(60)...)
	must(t, r.Postgres.Start(r.ctx()))
	r.Pool.Reset()
	r.wantOnce(60)
	r.wantNoAttemptSpent()
}

func TestNATSRestartUnderARunningTask(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		g := newGate()
		w := m.handle(r.worker(attemptsOf(1), leaseOf(time.Second)), placeThen(g.pass))
		r.order(orderIDs(4)...)
		r.run(w)
		g.waitEntered(t, 1)
		r.NATS.Stop()
		r.waitUnhealthy(w, "NATS")
		g.open()
		r.waitCount(1, `SELECT least(count(*), 1) FROM orders`)
		must(t, r.NATS.Start())
		r.waitHealthy(w)
		r.order("later")
		r.wantOnce(5)
		r.wantNoAttemptSpent()
	})
}

func TestWorkerWaitsForBothServersAtTheStart(t *testing.T) {
	r := newRig(t)
	postgres, viaPostgres := r.postgresProxy()
	broker, viaBroker := r.natsProxy()
	noPostgres, noBroker := postgres.Cut(), broker.Cut()
	r.order("o")
	w := each.handle(r.worker(viaPostgres, viaBroker), place)
	r.run(w)
	r.waitUnhealthy(w, "Postgres")
	noPostgres.Stop()
	r.waitUnhealthy(w, "NATS")
	noBroker.Stop()
	r.wantOnce(1)
}

func TestWorkerStopsDuringAnOutage(t *testing.T) {
	r := newRig(t)
	proxy, proxied := r.postgresProxy()
	w := each.handle(r.worker(proxied, leaseOf(time.Second)), place)
	stop := r.run(w)
	r.waitHealthy(w)
	proxy.Cut()
	r.order("o")
	r.waitUnhealthy(w, "Postgres")
	stop()
	r.run(each.handle(r.worker(leaseOf(time.Second)), place))
	r.wantOnce(1)
}
