package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/dev/demo/provider"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/wirefault"
)

// rig is the servers, the proxies in front of them, and the workers behind those.
type rig struct {
	settings
	began time.Time

	// A fault holds the lock of what it takes down.
	postgresLock, clusterLock, deployLock sync.Mutex

	postgres *devservers.Postgres
	cluster  cluster
	workers  []worker
	// failovers last from the start of a standby until it has taken over.
	failovers []span

	// postgresProxies are the workers' and the driver's. All follow a promotion.
	postgresProxies []*wirefault.Postgres
	// No fault strikes the way of these pools. The faults have control to themselves,
	// since the commits of pool's users may be waiting for a fault to go on.
	pool, control *pgxpool.Pool
	// js is journal, by the type that producers know.
	js       jetstream.JetStream
	journal  journal
	operator *admin.Admin
	provider *provider.Server
	feed     *feed
	helpdesk *helpdesk
	// holdsSeen is written by attendToHolds, and after that by the checker.
	holdsSeen map[string]hold

	history history
	// holdUps has the times of publishes that a frozen worker or a partition held up.
	holdUpsLock sync.Mutex
	holdUps     []span
	// losses last from a backup of the broker, to which it was put back, until the repair.
	losses []span

	closers []func()
}

// newRig returns a rig to close even with an error.
func newRig(ctx context.Context, s settings) (*rig, error) {
	r := &rig{settings: s, helpdesk: newHelpdesk(), holdsSeen: map[string]hold{}}
	if err := r.startServers(ctx); err != nil {
		return r, err
	}
	var err error
	if r.provider, err = startProvider(r.helpdesk); err != nil {
		return r, err
	}
	r.closers = append(r.closers, r.provider.Close)
	r.feed = &feed{js: r.js, work: s.workload()}
	err = r.startWorkers(r.provider.URL())
	r.began = time.Now()
	return r, err
}

func (r *rig) startServers(ctx context.Context) (err error) {
	// The cluster forms while Postgres starts.
	if err := r.cluster.start(r.logs); err != nil {
		return err
	}
	if err := r.startPostgres(ctx); err != nil {
		return err
	}
	if err := r.createStreams(ctx); err != nil {
		return err
	}
	r.operator, err = admin.New(admin.Config{Pool: r.control, JetStream: r.js})
	return err
}

func (r *rig) startPostgres(ctx context.Context) (err error) {
	r.postgres, err = devservers.StartPostgres(ctx, devservers.PostgresOptions{Source: devservers.SourceInstalled, Settings: map[string]string{
		"shared_buffers": "512MB", "max_wal_size": "384MB", "wal_keep_size": "256MB",
		"max_connections": "600", // A silent connection keeps its session.
	}})
	if err != nil {
		return err
	}
	proxy, err := r.startPostgresProxy()
	if err != nil {
		return err
	}
	for _, pool := range []**pgxpool.Pool{&r.pool, &r.control} {
		// The driver goes on writing while the workers' sessions are read-only.
		if *pool, err = pgxpool.New(ctx, proxy.URL()+"&pool_max_conns=6&default_transaction_read_only=off"); err != nil {
			return err
		}
		r.closers = append(r.closers, (*pool).Close)
	}
	return createTables(ctx, r.pool)
}

func (r *rig) startPostgresProxy() (*wirefault.Postgres, error) {
	proxy, err := wirefault.StartPostgres(r.postgres.URL())
	if err == nil {
		r.postgresProxies, r.closers = append(r.postgresProxies, proxy), append(r.closers, proxy.Close)
	}
	return proxy, err
}

func (r *rig) createStreams(ctx context.Context) (err error) {
	if err := r.cluster.awaitHealth(ctx); err != nil {
		return err
	}
	if r.journal.JetStream, err = connect(r.cluster.url(), jetstream.WithPublishAsyncTimeout(3*time.Second)); err != nil {
		return err
	}
	r.js, r.closers = &r.journal, append(r.closers, r.journal.Conn().Close)
	for _, config := range streams {
		if err := await(ctx, "stream "+config.Name, func(ctx context.Context) (bool, error) {
			_, err := r.js.CreateStream(ctx, config)
			return err == nil, err
		}); err != nil {
			return err
		}
	}
	return nil
}

func (r *rig) close() (err error) {
	for i := len(r.closers) - 1; i >= 0; i-- {
		r.closers[i]()
	}
	err = r.cluster.close()
	if r.postgres != nil {
		err = errors.Join(err, r.postgres.Close())
	}
	return err
}
