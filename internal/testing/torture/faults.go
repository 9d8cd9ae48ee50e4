package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/testing/wirefault"
)

// atStep takes a worker that no other fault has, and calls signal while one of
// its tasks stands at the fault's step. Its other tasks are wherever they are.
func (r *rig) atStep(ctx context.Context, f *fault, signal func(*worker) error) (int, error) {
	step := pick(f, steps...)
	w, err := r.takeWorker(ctx, f)
	if err != nil {
		return 0, err
	}
	defer w.Unlock()
	before := len(w.process.Stdout())
	_, err = fmt.Fprintln(w.orders, step)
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
		r.noteHoldUp(time.Now())
		return errors.Join(err, w.process.Thaw())
	})
}

// deploy restarts the workers one after another, and each must drain.
func (r *rig) deploy(ctx context.Context, f *fault) (int, error) {
	r.deployLock.Lock()
	defer r.deployLock.Unlock()
	for i := range r.workers {
		if err := r.restart(ctx, f, &r.workers[i]); err != nil {
			return i, err
		}
	}
	return len(r.workers), nil
}

func (r *rig) restart(ctx context.Context, f *fault, w *worker) error {
	w.Lock()
	defer w.Unlock()
	r.feed.topUp()
	if err := r.whenActive(ctx, f, "application_name = '"+w.name+"' AND xact_start IS NOT NULL"); err != nil {
		return err
	}
	if err := r.drain(ctx, w); err != nil {
		return err
	}
	return w.start()
}

// noteHoldUp is called as publishes that were held up go on. They are stored within
// a second, and bear no time before from.
func (r *rig) noteHoldUp(from time.Time) {
	r.holdUpsLock.Lock()
	defer r.holdUpsLock.Unlock()
	r.holdUps = append(r.holdUps, span{from, time.Now().Add(time.Second)})
}

func commitsOf(f *fault) wirefault.Match {
	return wirefault.Match{Times: 1, Marker: pick(f,
		"INSERT INTO orders", "INSERT INTO trips", "INSERT INTO agents", "INSERT INTO notes", `INSERT INTO "semel".journal_effects`, `UPDATE "semel".journal_effects`,
		`INSERT INTO "semel".journal_memos`, `INSERT INTO "semel".task_pending`, `"semel".relay_outbox_sent`, `INSERT INTO "semel".relay_marks`, `INSERT INTO "semel".journal_waits`, `DELETE FROM "semel".journal_wakeups`, "")}
}

func (r *rig) loseCommitReply(ctx context.Context, f *fault) (int, error) {
	match := commitsOf(f)
	match.Times = 0 // The first ones may fail for another fault's reason.
	lost := r.armCommits(func(p *wirefault.Postgres) wirefault.CommitFault { return p.DropCommitReply(match) })
	defer lost.stop()
	err := r.underLoad(ctx, f, "a commit of "+match.Marker, func(context.Context) (bool, error) { return lost.committed() > 0, nil })
	return lost.committed(), err
}

func (r *rig) delayCommit(ctx context.Context, f *fault) (int, error) {
	match := commitsOf(f)
	held := r.armCommits(func(p *wirefault.Postgres) wirefault.CommitFault { return p.HoldCommit(match) })
	defer held.stop()
	err := r.awaitFired(ctx, f, "a commit of "+match.Marker, held)
	pace.Sleep(ctx, pick(f, lease/20, lease/4, lease/2))
	return held.fired(), err
}

// strandCommit is a client that vanishes in the middle of a batch. Postgres has all
// of the transaction but its COMMIT, and keeps its locks.
func (r *rig) strandCommit(ctx context.Context, f *fault) (int, error) {
	match := commitsOf(f)
	held := r.armCommits(func(p *wirefault.Postgres) wirefault.CommitFault { return p.HoldCommit(match) })
	time.AfterFunc(patience, held.stop)
	err := r.awaitFired(ctx, f, "a commit of "+match.Marker, held)
	for _, fault := range held {
		if fault.Fired() == 0 {
			fault.Stop()
		}
	}
	return held.fired(), err
}

func (r *rig) armCommits(with func(*wirefault.Postgres) wirefault.CommitFault) (faults armed) {
	for i := range r.workers {
		faults = append(faults, with(r.workers[i].postgres).Fault)
	}
	return faults
}

func (r *rig) loseAcks(ctx context.Context, f *fault) (int, error) {
	match := wirefault.Match{Times: 40, Marker: pick(f, ".orders.", ".trips.")}
	return r.dropFrames(ctx, f, func(p *wirefault.NATS) *wirefault.Fault { return p.DropAcks(match) })
}

func (r *rig) losePubAcks(ctx context.Context, f *fault) (int, error) {
	match := wirefault.Match{Times: 10, Marker: pick(f, "brief.done", "events.done", "brief.done", notifySubject)}
	return r.dropFrames(ctx, f, func(p *wirefault.NATS) *wirefault.Fault { return p.DropPubAcks(match) })
}

func (r *rig) dropFrames(ctx context.Context, f *fault, with func(*wirefault.NATS) *wirefault.Fault) (int, error) {
	var drops armed
	for i := range r.workers {
		drops = append(drops, arm(r.workers[i].nats, with)...)
	}
	defer drops.stop()
	err := r.awaitFired(ctx, f, "a frame to drop", drops)
	return drops.fired(), err
}

// whenActive returns while some transaction is as the condition says.
func (r *rig) whenActive(ctx context.Context, f *fault, condition string) error {
	return r.underLoad(ctx, f, "a transaction with "+condition, func(ctx context.Context) (found bool, err error) {
		err = r.control.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE `+condition+`)`).Scan(&found)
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
	defer r.noteOutage()()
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
	began := time.Now()
	standby, err := r.postgres.StartStandby(ctx)
	if err != nil {
		return 0, err
	}
	if err := r.awaitStandby(ctx, f); err != nil {
		return 0, errors.Join(err, standby.Close())
	}
	defer r.noteOutage()()
	if err := errors.Join(standby.Crash(), r.whenActive(ctx, f, waitingForStandby)); err != nil {
		return 0, errors.Join(err, standby.Close())
	}
	old := r.postgres
	r.postgres = standby
	defer func() { _ = old.Close() }() // It only has files left to remove.
	if err := errors.Join(old.Crash(), standby.Start(ctx), standby.Promote(ctx)); err != nil {
		return 0, err
	}
	for _, proxy := range r.postgresProxies {
		proxy.Retarget(standby.URL())
	}
	r.failovers = append(r.failovers, span{began, time.Now()})
	return 1, r.holds(ctx, "", fmt.Sprintf(`pg_walfile_name(pg_current_wal_lsn()) LIKE '%08X%%'`, len(r.failovers)+1))
}

const waitingForStandby = "wait_event = 'SyncRep'"

// awaitStandby returns once the standby has every commit that was ever confirmed.
func (r *rig) awaitStandby(ctx context.Context, f *fault) error {
	// The checkpointer is who turns the waiting on, and between checkpoints.
	if err := r.holds(ctx, `CHECKPOINT`, `true`); err != nil {
		return err
	}
	if err := r.whenActive(ctx, f, waitingForStandby); err != nil {
		return err
	}
	return r.holds(ctx, `SELECT pg_logical_emit_message(true, 'torture', '')`, `true`)
}

// refuseWrites makes Postgres read-only until a worker has logged the refusal. Every
// other time it does so by a setting that the sessions keep after the fault, as
// they do when they stay on the old primary of a failover.
func (r *rig) refuseWrites(ctx context.Context, f *fault) (refusals int, err error) {
	r.postgresLock.Lock()
	defer r.postgresLock.Unlock()
	target, apply := "SYSTEM", `pg_reload_conf()`
	undo := apply
	if pick(f, false, true) {
		target, apply, undo = "ROLE CURRENT_USER", endWorkerSessions, "true"
	}
	if err := r.whenActive(ctx, f, "backend_xid IS NOT NULL"); err != nil {
		return 0, err
	}
	logs, err := r.followLogs()
	if err != nil {
		return 0, err
	}
	defer logs.close()
	defer r.noteOutage()()
	if err := r.holds(ctx, `ALTER `+target+` SET default_transaction_read_only = on`, apply); err != nil {
		return 0, err
	}
	err = r.underLoad(ctx, f, "a worker to be refused a write", func(context.Context) (bool, error) {
		found, err := logs.count("SQLSTATE 25006")
		refusals += found
		return refusals > 0, err
	})
	pace.Sleep(ctx, pick(f, lease/10, lease/2, lease*5/4))
	return refusals, errors.Join(err, r.holds(ctx, `ALTER `+target+` RESET default_transaction_read_only`, undo))
}

const endWorkerSessions = `count(pg_terminate_backend(pid)) >= 0 FROM pg_stat_activity WHERE application_name LIKE '` + workerPrefix + `%'`

// holds runs statements and then requires a condition, past any connections
// that a fault has left dead in the pool.
func (r *rig) holds(ctx context.Context, statements, condition string) error {
	return await(ctx, condition, func(ctx context.Context) (ok bool, err error) {
		if _, err = r.control.Exec(ctx, statements); err == nil {
			err = r.control.QueryRow(ctx, "SELECT "+condition).Scan(&ok)
		}
		return ok, err
	})
}
