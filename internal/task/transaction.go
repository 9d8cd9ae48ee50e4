package task

import (
	"context"
	"sync/atomic"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
)

// transaction is an open transaction and the tasks that are in it.
type transaction struct {
	e     *Engine
	tx    *pg.Tx
	tasks []*task
	// runs is those that it is to commit.
	runs []*Run
	// inLine is set while it has a place in the line for connections.
	inLine bool
	// chains is set if the commit may carry another task's claim.
	chains bool
	// leasing is set if the transaction is for taking leases, and runs none of the user's code.
	leasing bool
	// hooked is set once OnBegin has run, and disguised while a role that it took
	// may be in force.
	hooked, disguised bool
	// mustPart is set once one of its tasks has tried to cancel another.
	mustPart atomic.Bool
	// unread is nil until readUnread has run.
	unread map[*task][]journal.Unread
}

func (e *Engine) newTransaction(tasks ...*task) *transaction {
	for _, t := range tasks {
		t.prepareClaim()
	}
	return &transaction{e: e, tasks: tasks}
}

// prepareClaim forgets the task's part in its last transaction.
func (t *task) prepareClaim() {
	copies := 1 + len(t.copies)
	if t.lease != nil {
		copies = 0
	}
	t.claimed = claimed{key: Claim{
		ID: t.id, Identity: t.Identity, Fingerprint: t.Fingerprint, Sent: t.Sent, StoredAt: t.Message.StoredAt, Copies: copies,
	}}
	if !t.Request {
		t.key.Subject = t.Message.Subject
	}
}

// finishWith has the commit finish a task's key with what a run has asked for.
func (tr *transaction) finishWith(t *task, run *Run) { t.run, tr.runs = run, append(tr.runs, run) }

// transact is the protocol: one transaction that claims the tasks' keys, lets act
// work on those that it got, and commits all that they have asked for.
//
// Without a failure, every task has its result, and those that are Stored may be
// acked. With one, the transaction was rolled back or its fate is unknown, and
// either way the next claim finds out.
func (e *Engine) transact(ctx context.Context, tasks []*task, act func(*transaction, context.Context) *failure) *failure {
	tr, f := e.claim(ctx, tasks...)
	if f != nil {
		return f
	}
	defer tr.end(ctx)
	if len(tasks) == 1 && tr.tasks[0].result.Outcome == Busy {
		return nil // Nothing is worth a commit.
	}
	ctx = context.WithValue(ctx, transactionKey{}, tr)
	if f := act(tr, ctx); f != nil {
		return f
	}
	return tr.commit(ctx)
}

// begin waits for a connection and sends the opening batch, unless the task
// before it in the line has done so.
func (tr *transaction) begin(ctx context.Context, opening *pg.Batch, mayChain bool) (err error) {
	t := tr.tasks[0]
	if t.Request && t.lease == nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, tr.e.requestPatience(t))
		defer cancel()
	}
	var offer *pg.Batch
	tr.chains = mayChain && len(tr.tasks) == 1 && t.chains()
	if tr.chains {
		offer = opening
	}
	tr.tx, err = tr.e.DB.TaskLine().Enter(ctx, offer, tr.e.linePatience())
	if err != nil {
		return err
	}
	tr.inLine = true
	if tr.tx != nil {
		return nil
	}
	ctx, cancel := tr.e.Bounded(ctx)
	defer cancel()
	tr.tx, err = tr.e.DB.Begin(ctx, opening)
	return err
}

// end rolls back unless the transaction has committed. It may be called again.
func (tr *transaction) end(ctx context.Context) {
	if tr.tx != nil {
		tr.tx.End(ctx)
	}
	if tr.inLine {
		tr.inLine = false
		tr.e.DB.TaskLine().Leave()
	}
}

func (tr *transaction) fail(at stage, err error) *failure {
	return &failure{stage: at, err: err, lost: tr.tx != nil && tr.tx.Status() == 0, culprit: -1}
}

func (tr *transaction) probe(ctx context.Context, step probe.Step) {
	for _, t := range tr.tasks {
		if t.run != nil {
			t.probe(ctx, step)
		}
	}
}

func (t *task) probe(ctx context.Context, step probe.Step) {
	probe.At(ctx, probe.Event{Step: step, Identity: t.Identity, Name: t.Message.Subject})
}
