package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/testing/wirefault"
)

// atStep takes a worker that no other fault has, and calls signal while one of
// its tasks stands at the fault's step. Its other tasks are wherever they are.
func (r *rig) atStep(ctx context.Context, f *fault, signal func(*worker) error) (int, error) {
	var w *worker
	if err := await(ctx, "a free worker", func(context.Context) (bool, error) {
		for i := range workerCount {
			if w = &r.workers[(f.choice+i)%workerCount]; w.TryLock() {
				return true, nil
			}
		}
		return false, nil
	}); err != nil {
		return 0, err
	}
	defer w.Unlock()
	step, before := pick(f, steps...), len(w.process.Stdout())
	_, err := fmt.Fprintln(w.orders, step)
	if err == nil {
		err = r.underLoad(ctx, f, "a task to be "+string(step), func(context.Context) (bool, error) {
			return len(w.process.Stdout()) > before || w.process.Exited(), nil
		})
	}
	if err = errors.Join(err, w.alive()); err != nil {
		return 0, err
	}
	return 1, signal(w)
}

func (r *rig) kill(ctx context.Context, f *fault) (int, error) {
	return r.atStep(ctx, f, func(w *worker) error {
		w.kill()
		return w.start()
	})
}

func (r *rig) freeze(ctx context.Context, f *fault) (int, error) {
	return r.atStep(ctx, f, func(w *worker) error {
		if err := w.process.Freeze(); err != nil {
			return err
		}
		// Released now, so that it runs on the instant of the thaw, before the
		// worker's timers have told it that its time is up.
		_, err := fmt.Fprintln(w.orders)
		pace.Sleep(ctx, lease*3/2)
		r.thawsLock.Lock()
		defer r.thawsLock.Unlock()
		r.thaws = append(r.thaws, time.Now())
		return errors.Join(err, w.process.Thaw())
	})
}

func commitsOf(f *fault) wirefault.Match {
	return wirefault.Match{Times: 3, Marker: pick(f,
		"INSERT INTO orders", "INSERT INTO trips", `INSERT INTO "semel".effects`, `UPDATE "semel".effects`,
		`INSERT INTO "semel".memos`, `INSERT INTO "semel".pending`, `"semel".outbox_sent`, `INSERT INTO "semel".waits`, `DELETE FROM "semel".wakeups`, "")}
}

func (r *rig) loseCommitReply(ctx context.Context, f *fault) (int, error) {
	match := commitsOf(f)
	match.Times = 0 // The first ones may fail for another fault's reason.
	lost := r.postgresProxy.DropCommitReply(match)
	defer lost.Stop()
	err := r.underLoad(ctx, f, "a commit of "+match.Marker, func(context.Context) (bool, error) { return lost.Committed() > 0, nil })
	return lost.Committed(), err
}

func (r *rig) delayCommit(ctx context.Context, f *fault) (int, error) {
	held := r.postgresProxy.HoldCommit(commitsOf(f))
	defer held.Release()
	err := r.underLoad(ctx, f, "a commit of "+commitsOf(f).Marker, func(context.Context) (bool, error) { return held.Fired() > 0, nil })
	pace.Sleep(ctx, pick(f, lease/20, lease/4, lease/2))
	return held.Fired(), err
}

func (r *rig) loseAcks(ctx context.Context, f *fault) (int, error) {
	match := wirefault.Match{Times: 40, Marker: pick(f, ".orders.", ".trips.", ".notices.")}
	return r.dropFrames(ctx, f, func(p *wirefault.NATS) *wirefault.Fault { return p.DropAcks(match) })
}

func (r *rig) losePubAcks(ctx context.Context, f *fault) (int, error) {
	match := wirefault.Match{Times: 10, Marker: pick(f, "brief.done", "events.done", "brief.done", notifySubject)}
	return r.dropFrames(ctx, f, func(p *wirefault.NATS) *wirefault.Fault { return p.DropPubAcks(match) })
}

func (r *rig) dropFrames(ctx context.Context, f *fault, arm func(*wirefault.NATS) *wirefault.Fault) (dropped int, err error) {
	var armed []*wirefault.Fault
	for _, proxy := range r.natsProxies {
		fault := arm(proxy)
		defer fault.Stop()
		armed = append(armed, fault)
	}
	err = r.underLoad(ctx, f, "a frame to drop", func(context.Context) (bool, error) {
		dropped = 0
		for _, fault := range armed {
			dropped += fault.Fired()
		}
		return dropped > 0, nil
	})
	return dropped, err
}

// whenActive returns while some transaction is as the condition says.
func (r *rig) whenActive(ctx context.Context, f *fault, condition string) error {
	return r.underLoad(ctx, f, "a transaction with "+condition, func(ctx context.Context) (found bool, err error) {
		err = r.pool.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE `+condition+`)`).Scan(&found)
		return found, err
	})
}

func (r *rig) crashPostgres(ctx context.Context, f *fault) (int, error) {
	r.postgresLock.Lock()
	defer r.postgresLock.Unlock()
	// Only crash recovery empties an unlogged table.
	if err := r.holds(ctx, `CREATE UNLOGGED TABLE IF NOT EXISTS canary (); INSERT INTO canary DEFAULT VALUES`, `EXISTS (SELECT FROM canary)`); err != nil {
		return 0, err
	}
	if err := r.whenActive(ctx, f, "backend_xid IS NOT NULL"); err != nil {
		return 0, err
	}
	if err := errors.Join(r.postgres.Crash(), r.postgres.Start(ctx)); err != nil {
		return 0, err
	}
	return 1, r.holds(ctx, "", `NOT EXISTS (SELECT FROM canary)`)
}

// promote fails over at the worst moment: the primary has commits that its
// standby never got, and these are lost with it.
func (r *rig) promote(ctx context.Context, f *fault) (int, error) {
	r.postgresLock.Lock()
	defer r.postgresLock.Unlock()
	standby, err := r.postgres.StartStandby(ctx)
	if err != nil {
		return 0, err
	}
	if err := r.strand(ctx, f, standby); err != nil {
		return 0, errors.Join(err, standby.Close())
	}
	old := r.postgres
	r.postgres = standby
	defer func() { _ = old.Close() }() // It only has files left to remove.
	if err := errors.Join(old.Crash(), standby.Start(ctx), standby.Promote(ctx)); err != nil {
		return 0, err
	}
	r.postgresProxy.Retarget(standby.URL())
	r.poolProxy.Retarget(standby.URL())
	r.promotions++
	return 1, r.holds(ctx, "", fmt.Sprintf(`pg_walfile_name(pg_current_wal_lsn()) LIKE '%08X%%'`, r.promotions+1))
}

// strand stops the standby once it has every commit that was ever confirmed,
// and returns when later ones are waiting for it.
func (r *rig) strand(ctx context.Context, f *fault, standby *devservers.Postgres) error {
	const waiting = "wait_event = 'SyncRep'"
	// The checkpointer is who turns the waiting on, and between checkpoints.
	if err := r.holds(ctx, `CHECKPOINT`, `true`); err != nil {
		return err
	}
	if err := r.whenActive(ctx, f, waiting); err != nil {
		return err
	}
	if err := r.holds(ctx, `SELECT pg_logical_emit_message(true, 'torture', '')`, `true`); err != nil {
		return err
	}
	if err := standby.Crash(); err != nil {
		return err
	}
	return r.whenActive(ctx, f, waiting)
}

// holds runs statements and then requires a condition, past any connections
// that a fault has left dead in the pool.
func (r *rig) holds(ctx context.Context, statements, condition string) error {
	return await(ctx, condition, func(ctx context.Context) (ok bool, err error) {
		if _, err = r.pool.Exec(ctx, statements); err == nil {
			err = r.pool.QueryRow(ctx, "SELECT "+condition).Scan(&ok)
		}
		return ok, err
	})
}

func (r *rig) loseLeader(ctx context.Context, f *fault) (int, error) {
	r.clusterLock.Lock()
	defer r.clusterLock.Unlock()
	stream := pick(f, tasksStream, briefStream, eventsStream)
	leader, err := r.cluster.Leader(ctx, stream)
	if err != nil {
		return 0, err
	}
	if err := r.whenActive(ctx, f, "backend_xid IS NOT NULL"); err != nil {
		return 0, err
	}
	leader.Stop()
	// The stopped node cannot be the answer.
	if _, err := r.cluster.Leader(ctx, stream); err != nil {
		return 0, err
	}
	pace.Sleep(ctx, lease/2)
	err = leader.Start()
	for _, stream := range []string{tasksStream, briefStream, eventsStream} {
		err = errors.Join(err, r.cluster.WaitCurrent(ctx, stream))
	}
	return 1, err
}
