package main

import (
	"context"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/testing/wirefault"
)

// These faults take one worker's way to one server.

// way is the proxies between a worker and a server.
type way func(*worker) []*wirefault.Proxy

func toPostgres(w *worker) []*wirefault.Proxy { return []*wirefault.Proxy{&w.postgres.Proxy} }

func toNATS(w *worker) (proxies []*wirefault.Proxy) {
	for _, proxy := range w.nats {
		proxies = append(proxies, &proxy.Proxy)
	}
	return proxies
}

// armed is one fault on several proxies.
type armed []*wirefault.Fault

func arm[P any](proxies []P, with func(P) *wirefault.Fault) (a armed) {
	for _, proxy := range proxies {
		a = append(a, with(proxy))
	}
	return a
}

func (a armed) fired() (total int) {
	for _, fault := range a {
		total += fault.Fired()
	}
	return total
}

func (a armed) committed() (total int) {
	for _, fault := range a {
		total += wirefault.CommitFault{Fault: fault}.Committed()
	}
	return total
}

func (a armed) stop() {
	for _, fault := range a {
		fault.Stop()
	}
}

// takeBusyWorker locks a worker, and returns while it is in a transaction.
func (r *rig) takeBusyWorker(ctx context.Context, f *fault) (*worker, error) {
	w, err := r.takeWorker(ctx, f)
	if err != nil {
		return nil, err
	}
	if err := r.whenActive(ctx, f, "application_name = '"+w.name+"' AND backend_xid IS NOT NULL"); err != nil {
		w.Unlock()
		return nil, err
	}
	return w, nil
}

// silence never tells either side: the sockets stay open, and swallow bytes, for
// longer than any bound. New connections work, so the fault counts as healed at once.
func silence(server way) strike {
	return func(r *rig, ctx context.Context, f *fault) (int, error) {
		w, err := r.takeBusyWorker(ctx, f)
		if err != nil {
			return 0, err
		}
		defer w.Unlock()
		forgotten := arm(server(w), (*wirefault.Proxy).Forget)
		time.AfterFunc(patience, forgotten.stop)
		healed := r.noteHealing(f, w)
		if err := r.awaitFired(ctx, f, "bytes to swallow", forgotten); err != nil {
			return 0, err
		}
		// The worker stays locked, since a restart by another fault would do its recovery for it.
		err = r.awaitRowsBy(ctx, f, w.name, healed)
		return forgotten.fired(), err
	}
}

func cutOneWay(server way) strike {
	return func(r *rig, ctx context.Context, f *fault) (int, error) {
		w, err := r.takeBusyWorker(ctx, f)
		if err != nil {
			return 0, err
		}
		defer w.Unlock()
		lost := pick(f, wirefault.ToClient, wirefault.ToServer)
		cut := arm(server(w), func(p *wirefault.Proxy) *wirefault.Fault { return p.CutOneWay(lost) })
		err = r.awaitFired(ctx, f, "bytes to swallow", cut)
		pace.Sleep(ctx, pick(f, lease/4, lease*3/4, lease*3/2))
		cut.stop()
		if err != nil {
			return 0, err
		}
		return cut.fired(), r.awaitRowsBy(ctx, f, w.name, r.noteHealing(f, w))
	}
}

func (r *rig) awaitFired(ctx context.Context, f *fault, what string, faults armed) error {
	return r.underLoad(ctx, f, what, func(context.Context) (bool, error) { return faults.fired() > 0, nil })
}
