package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/wirefault"
)

const workerCount = 3

// workerPrefix starts the name of every worker process.
const workerPrefix = "worker-"

// worker is the place of one worker process, which is started again when killed.
// It reaches the servers through proxies of its own.
type worker struct {
	// A fault holds the lock for as long as it has the worker to itself.
	sync.Mutex
	number   int
	settings workerSettings
	postgres *wirefault.Postgres
	nats     []*wirefault.NATS

	starts int
	// name is the process's application_name in Postgres.
	name    string
	process *process.Process
	orders  *os.File // its standard input
}

func (r *rig) startWorkers(providerURL string) error {
	r.workers = make([]worker, workerCount)
	for i := range r.workers {
		w := &r.workers[i]
		w.number = i
		natsURL, err := r.startProxies(w)
		if err != nil {
			return err
		}
		w.settings = workerSettings{NATS: natsURL, Provider: providerURL, Log: filepath.Join(r.logs, fmt.Sprintf("worker-%d.log", i))}
		for _, s := range r.played() {
			w.settings.Scenarios = append(w.settings.Scenarios, s.name)
		}
		if err := w.start(); err != nil {
			return err
		}
		r.closers = append(r.closers, w.kill)
	}
	return nil
}

func (r *rig) startProxies(w *worker) (natsURL string, err error) {
	if w.postgres, err = r.startPostgresProxy(); err != nil {
		return "", err
	}
	var urls []string
	for _, node := range r.cluster.nodes {
		proxy, err := wirefault.StartNATS(node.url())
		if err != nil {
			return "", err
		}
		w.nats, urls, r.closers = append(w.nats, proxy), append(urls, proxy.URL()), append(r.closers, proxy.Close)
	}
	return strings.Join(urls, ","), nil
}

func (w *worker) start() error {
	w.starts++
	w.name = fmt.Sprintf("%s%d-%d", workerPrefix, w.number, w.starts)
	settings := w.settings
	settings.Postgres = w.postgres.URL() + "&application_name=" + w.name
	input, orders, err := os.Pipe()
	if err != nil {
		return err
	}
	defer input.Close()
	// A race in a worker must not go unseen just because the worker is killed.
	p, err := startChild(workerVariable, settings, input, "halt_on_error=1")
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
	if err := w.process.Alive(); err != nil {
		return fmt.Errorf("%s: %w", w.name, err)
	}
	return nil
}

// takeWorker locks a worker that no other fault has.
func (r *rig) takeWorker(ctx context.Context, f *fault) (w *worker, err error) {
	err = await(ctx, "a free worker", func(context.Context) (bool, error) {
		for i := range len(r.workers) {
			w = &r.workers[(f.choice+i)%len(r.workers)]
			if w.TryLock() {
				return true, nil
			}
		}
		return false, nil
	})
	return w, err
}

// drain sends SIGTERM, and requires a clean exit.
func (r *rig) drain(ctx context.Context, w *worker) error {
	defer w.kill()
	// A process that has only just started is not yet listening for the signal.
	connected := `EXISTS (SELECT FROM pg_stat_activity WHERE application_name = '` + w.name + `')`
	if err := w.alive(); err != nil {
		return err
	}
	if err := r.holds(ctx, "", connected); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := w.process.Drain(ctx); err != nil {
		return fmt.Errorf("%s: %w", w.name, err)
	}
	return nil
}

func (r *rig) drainWorkers(ctx context.Context) error {
	var draining errgroup.Group
	for i := range r.workers {
		draining.Go(func() error { return r.drain(ctx, &r.workers[i]) })
	}
	return draining.Wait()
}

// logTails reads what the workers log from now on.
type logTails []*os.File

func (r *rig) followLogs() (tails logTails, err error) {
	for i := range r.workers {
		log, err := os.OpenFile(r.workers[i].settings.Log, os.O_RDONLY|os.O_CREATE, 0o600)
		if err == nil {
			tails = append(tails, log)
			_, err = log.Seek(0, io.SeekEnd)
		}
		if err != nil {
			tails.close()
			return nil, err
		}
	}
	return tails, nil
}

// count is how often a text was logged since the last call.
func (t logTails) count(text string) (count int, err error) {
	for _, log := range t {
		lines, err := io.ReadAll(log)
		if err != nil {
			return 0, err
		}
		count += strings.Count(string(lines), text)
	}
	return count, nil
}

func (t logTails) close() {
	for _, log := range t {
		_ = log.Close() // It was only read.
	}
}
