package semeltest

import (
	"strings"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/tasks"
)

// Advance moves Semel's clock forward: every sleep and timeout that has begun
// comes due d sooner, and so does the expiry of every task that is in its stream or has
// left it. The next [Env.Run] acts on those that have.
//
// A wait that begins in that run starts from its full length, so advance once for
// each wait in a row. Keys and effects do not age, and neither time.Now nor
// Postgres's now() moves.
func (e *Env) Advance(d time.Duration) {
	e.t.Helper()
	if d < 0 {
		e.t.Fatalf("semeltest: the clock cannot go back, as Advance(%s) asks", d)
	}
	e.skips = append(e.skips, skip{time.Now(), d})
	e.advanceSchedules(d)
	e.Exec(`UPDATE semel.journal_waits SET deadline = deadline - $1::bigint * interval '1 microsecond' WHERE ended_at IS NULL`, d.Microseconds())
	e.Exec(strings.ReplaceAll(`UPDATE {schema}.task_pending p SET due_at = `+journal.DueWithWaits("due_at", "p.waits")+` WHERE waits IS NOT NULL`, "{schema}", "semel"))
}

// Signal sends a signal, as [tasks.Client.Signal] does, for the next [Env.Run] to
// act on. For a scope, call that with [Env.Pool].
func (e *Env) Signal(key, name string, payload any) tasks.Receipt {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	receipt, err := e.taskClient().Signal(ctx, nil, key, name, payload)
	e.must("signal "+key, err)
	return receipt
}

// Send adds a message to a mailbox, as [tasks.Client.Send] does, for the next
// [Env.Run] to act on.
func (e *Env) Send(key, name, messageID string, payload any) tasks.Receipt {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	receipt, err := e.taskClient().Send(ctx, nil, key, name, messageID, payload)
	e.must("send to "+key, err)
	return receipt
}

// Cancel cancels a task, as [tasks.Client.Cancel] does, for the next [Env.Run] to
// act on.
func (e *Env) Cancel(key, reason string) tasks.Receipt {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	receipt, err := e.taskClient().Cancel(ctx, nil, key, reason)
	e.must("cancel "+key, err)
	return receipt
}

func (e *Env) taskClient() *tasks.Client {
	e.t.Helper()
	client, err := tasks.New(tasks.Config{Pool: e.Pool})
	e.must("reach the tasks", err)
	return client
}

// Then leaves something to be done once all is quiet, after which the workers run
// again. Several are done in order, each after a run of its own. It is how the
// scenario of a [Drill], which cannot call [Env.Run], answers a task that waits.
func (e *Env) Then(do func()) { e.then = append(e.then, do) }

// run runs the workers, and again after each thing that Then has left.
func (e *Env) run() error {
	e.t.Helper()
	for {
		if err := e.runUntilQuiet(); err != nil || len(e.then) == 0 {
			return err
		}
		do := e.then[0]
		e.then = e.then[1:]
		do()
	}
}
