package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/wirefault"
	"github.com/semel/semel/migrations"
)

const workerCount = 3

// rig is the servers, the proxies in front of them, and the workers behind those.
type rig struct {
	settings
	began time.Time

	// A fault holds the lock of the server or worker that it takes down.
	postgresLock, clusterLock sync.Mutex
	postgres                  *devservers.Postgres
	cluster                   *devservers.Cluster
	workers                   [workerCount]worker
	promotions                int

	postgresProxy *wirefault.Postgres
	natsProxies   []*wirefault.NATS
	// pool follows a promotion through a proxy of its own, which has no faults.
	pool      *pgxpool.Pool
	poolProxy *wirefault.Postgres
	js        jetstream.JetStream
	provider  *provider
	feed      *feed

	thawsLock sync.Mutex
	thaws     []time.Time

	closers []func()
}

// newRig returns a rig to close even with an error.
func newRig(ctx context.Context, s settings) (*rig, error) {
	r := &rig{settings: s, provider: newProvider(s.seed)}
	if err := r.startPostgres(ctx); err != nil {
		return r, err
	}
	natsURL, err := r.startNATS(ctx)
	if err != nil {
		return r, err
	}
	server := httptest.NewServer(r.provider)
	r.closers = append(r.closers, server.Close)
	r.feed = &feed{js: r.js, work: workload{seed: s.seed, planned: s.tasks, share: (s.tasks + s.faults - 1) / s.faults}}
	for i := range r.workers {
		w := &r.workers[i]
		w.settings = workerSettings{r.postgresProxy.URL(), natsURL, server.URL, filepath.Join(s.logs, fmt.Sprintf("worker-%d.log", i))}
		if err := w.start(); err != nil {
			return r, err
		}
		r.closers = append(r.closers, w.kill)
	}
	r.began = time.Now()
	return r, nil
}

func (r *rig) startPostgres(ctx context.Context) (err error) {
	r.postgres, err = devservers.StartPostgres(ctx, devservers.PostgresOptions{
		Source: devservers.SourceInstalled, Settings: map[string]string{"shared_buffers": "512MB", "max_wal_size": "384MB", "wal_keep_size": "256MB"},
	})
	if err != nil {
		return err
	}
	for _, proxy := range []**wirefault.Postgres{&r.postgresProxy, &r.poolProxy} {
		if *proxy, err = wirefault.StartPostgres(r.postgres.URL()); err != nil {
			return err
		}
		r.closers = append(r.closers, (*proxy).Close)
	}
	if r.pool, err = pgxpool.New(ctx, r.poolProxy.URL()); err != nil {
		return err
	}
	r.closers = append(r.closers, r.pool.Close)
	if _, err := r.pool.Exec(ctx, businessTables+";"+claimTables); err != nil {
		return err
	}
	return migrations.Up(ctx, r.pool, "")
}

func (r *rig) startNATS(ctx context.Context) (proxied string, err error) {
	if r.cluster, err = devservers.StartCluster(ctx); err != nil {
		return "", err
	}
	var urls []string
	for _, node := range r.cluster.Nodes {
		proxy, err := wirefault.StartNATS(node.URL())
		if err != nil {
			return "", err
		}
		r.natsProxies, urls, r.closers = append(r.natsProxies, proxy), append(urls, proxy.URL()), append(r.closers, proxy.Close)
	}
	if r.js, err = connect(r.cluster.URL(), jetstream.WithPublishAsyncTimeout(3*time.Second)); err != nil {
		return "", err
	}
	r.closers = append(r.closers, r.js.Conn().Close)
	for name, window := range map[string]time.Duration{tasksStream: 0, eventsStream: 0, briefStream: 100 * time.Millisecond} {
		config := jetstream.StreamConfig{Name: name, Subjects: []string{strings.ToLower(name) + ".>"}, Replicas: 3, Duplicates: window}
		if err := await(ctx, "stream "+name, func(ctx context.Context) (bool, error) {
			_, err := r.js.CreateStream(ctx, config)
			return err == nil, err
		}); err != nil {
			return "", err
		}
	}
	return strings.Join(urls, ","), nil
}

func (r *rig) close() (err error) {
	for i := len(r.closers) - 1; i >= 0; i-- {
		r.closers[i]()
	}
	if r.cluster != nil {
		err = r.cluster.Close()
	}
	if r.postgres != nil {
		err = errors.Join(err, r.postgres.Close())
	}
	return err
}

func (r *rig) drainWorkers(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for i := range r.workers {
		p := r.workers[i].process
		if code, err := p.Stop(ctx); err != nil || code != 0 {
			return errors.Join(fmt.Errorf("worker %d did not drain: status %d\n%s", i, code, p.Stderr()), err)
		}
	}
	return nil
}

// worker is the place of one worker process, which is started again when killed.
type worker struct {
	sync.Mutex
	settings workerSettings
	process  *process.Process
	orders   *os.File // its standard input
}

func (w *worker) start() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(w.settings)
	if err != nil {
		return err
	}
	input, orders, err := os.Pipe()
	if err != nil {
		return err
	}
	defer input.Close()
	// A race in a worker must not go unseen just because the worker is killed.
	p, err := process.Start(process.Options{Path: self, Stdin: input, Env: []string{workerVariable + "=" + string(encoded), "GORACE=halt_on_error=1", "GOGC=400"}})
	if err != nil {
		return errors.Join(err, orders.Close())
	}
	w.process, w.orders = p, orders
	return nil
}

func (w *worker) kill() {
	w.process.Kill()
	_ = w.orders.Close() // Nobody reads it any more.
}

// alive fails for a worker that ended by itself: no fault is a reason to.
func (w *worker) alive() error {
	if w.process.Exited() {
		return fmt.Errorf("a worker exited by itself:\n%s", w.process.Stderr())
	}
	return nil
}
