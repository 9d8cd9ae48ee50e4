package task

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// answer is what the inbox says to a task about its key.
type answer string

const (
	// With these three the key is the task's.
	keyFresh     answer = "fresh"
	keyOwn       answer = "own"        // under the task's lease
	keyTakenOver answer = "taken over" // from a lease that has lapsed

	keyDuplicate answer = "duplicate"
	keyConflict  answer = "conflict"
	keyBusy      answer = "busy"
	// keyCancelled has been cancelled before any task came.
	keyCancelled answer = "cancelled"
	keyParked    answer = "parked"
	// keyTooOld is unknown, but may have been purged.
	keyTooOld answer = "too old"
	// keyTaken is unknown, but another consumer may have run its message.
	keyTaken answer = "taken"
	// keyStranded is neither finished nor parked, which only a COMMIT from the
	// handler itself brings about.
	keyStranded answer = "stranded"
)

// ask is the inbox's rules. row is the key's row in pending, if it has one.
func (t *task) ask(key *Claim, row *Pending, watermark time.Time) answer {
	unrunAt := t.unrunAt()
	switch {
	case t.lease != nil && row != nil && row.Token == t.token:
		return keyOwn
	case key.Differs:
		return keyConflict
	case key.Placeholder && t.lease == nil && !t.Request:
		return keyCancelled
	case key.Ending != "" || key.Placeholder:
		return keyDuplicate
	case t.lease != nil:
		return keyBusy
	case key.Fresh && !unrunAt.IsZero() && !unrunAt.After(watermark):
		return keyTooOld
	case key.Fresh && t.TakenBy != "":
		return keyTaken
	case key.Fresh:
		return keyFresh
	case row == nil:
		return keyStranded
	case row.State != schema.Running:
		return keyParked
	case !t.mayTakeOver(row):
		return keyBusy
	case row.Token == t.token:
		return keyOwn
	}
	return keyTakenOver
}

// mayTakeOver reports whether t asks for a lease and row's has lapsed, or is
// t's own from a commit that went unanswered. A request leaves a stored message
// to the worker, since a request that fails is forgotten.
func (t *task) mayTakeOver(row *Pending) bool {
	switch {
	case row == nil || row.State != schema.Running || t.token.IsZero():
		return false
	case row.Token == t.token:
		return true
	}
	return row.DueIn <= 0 && (row.Request || !t.Request)
}

var errTooOld = errors.New("the message is older than keys that have been purged, so it may have run before; redrive it only if it has not")

// follow acts on an answer. Afterwards the task has the key, a decision to
// record, or its result.
func (t *task) follow(a answer, row *Pending) {
	switch a {
	case keyFresh:
		t.hasKey, t.progress = true, Progress{MayExpire: t.expiry != nil}
	case keyOwn:
		t.hasKey, t.replaces = true, t.token
	case keyTakenOver:
		t.hasKey, t.replaces, t.progress = true, row.Token, row.Progress
	case keyDuplicate:
		t.result = Result{Outcome: Duplicate, Ending: t.key.Ending, Value: t.key.Result}
		if t.key.Placeholder { // No task will run under it.
			t.result.Ending = schema.Abandoned
		}
	case keyBusy:
		t.result = Result{Outcome: Busy}
	case keyParked:
		t.result = Result{Outcome: Parked, State: row.State, Reason: row.Reason}
	case keyCancelled:
		t.cancelled, t.progress = t.key.Cancelled, Progress{}
		t.decision = t.cancelling()
	case keyTooOld:
		t.progress.MayExpire = t.expiry != nil
		t.decision = &Decision{Next: Hold, Reason: schema.ReasonTooOld, Err: errTooOld}
	case keyTaken:
		t.decision = &Decision{Next: Hold, Reason: schema.ReasonTooOld, Err: fmt.Errorf(
			"consumer %q took the message before this one had a handler for it, so it may have run; redrive it only if it should run here too", t.TakenBy)}
	case keyConflict:
		t.result = Result{Outcome: Conflict}
		if !t.Request && t.lease == nil {
			t.decision = &Decision{Next: Hold, Reason: schema.ReasonConflict, Err: semel.ErrConflict, aside: true}
		}
	case keyStranded:
		t.result = Result{Outcome: Parked, State: schema.Held, Reason: schema.ReasonTxEnded}
		if !t.Request {
			t.decision = &Decision{Next: Hold, Reason: schema.ReasonTxEnded, Err: ErrTxEnded}
		}
	}
	t.heedCancel()
}

const (
	// claimWait is how long a claim waits for a duplicate's transaction before it
	// answers Busy and frees its connection.
	claimWait = 250 * time.Millisecond

	// Groups hold many rows and so deadlock easily. They wait for a row only
	// briefly, and once two have met they run one at a time for a while.
	groupLockWait  = 25 * time.Millisecond
	queuedLockWait = 200 * time.Millisecond
	groupQueueWait = 2 * time.Second
	groupsQueueFor = 30 * time.Second
)

// inbox is what a claim has read besides the keys.
type inbox struct {
	rows      map[pg.ID]*Pending
	watermark pgtype.Timestamptz
}

// claim begins a transaction and asks the inbox about each task's key.
func (e *Engine) claim(ctx context.Context, tasks ...*task) (*transaction, *failure) {
	tr := e.newTransaction(tasks...)
	keys := make([]*Claim, len(tasks))
	for i, t := range tr.tasks {
		keys[i] = &t.key
	}
	old := slices.ContainsFunc(tasks, e.isOld)
	in := &inbox{rows: map[pg.ID]*Pending{}}
	err := tr.begin(ctx, e.opening(tasks, keys, old, in), !old)
	if err == nil {
		err = tr.readUnfinished(ctx, in)
	}
	if err != nil {
		defer tr.end(ctx)
		return nil, tr.fail(claiming, fmt.Errorf("claim: %w", err))
	}
	if !old && slices.ContainsFunc(tasks, e.isOld) { // It has aged while it waited.
		tr.end(ctx)
		return e.claim(ctx, tasks...)
	}
	for _, t := range tr.tasks {
		row := in.rows[t.id]
		t.follow(t.ask(&t.key, row, in.watermark.Time), row)
	}
	return tr, nil
}

// isOld reports whether a purge could be removing the key right now.
func (e *Engine) isOld(t *task) bool {
	return !t.unrunAt().IsZero() && time.Since(t.unrunAt()) > e.Retention/2
}

func (e *Engine) settings() TaskSettings {
	return TaskSettings{Isolation: e.Isolation, Idle: e.IdleTimeout, ClaimWait: claimWait, SaveRole: e.OnBegin != nil}
}

// opening is the first round trip.
func (e *Engine) opening(tasks []*task, keys []*Claim, old bool, in *inbox) *pg.Batch {
	t := tasks[0]
	var unexpected []*Claim
	for _, t := range tasks {
		if t.mayHaveStoredCancel() {
			unexpected = append(unexpected, &t.key)
		}
	}
	if len(tasks) == 1 && !old && t.lease == nil && unexpected == nil {
		return quickClaim(e.DB, e.settings(), e.Name, keys[0], &in.watermark)
	}
	b := taskBatch(e.DB, e.settings())
	claimKeys(b, e.Name, keys, false)
	if unexpected != nil {
		heedStoredCancels(b, e.Name, unexpected)
	}
	if t.lease != nil {
		// While this lock is held nobody can take the task over, so the lease
		// needs no renewal, which at REPEATABLE READ would fail this transaction.
		ids := make([]pg.ID, len(tasks))
		for i, t := range tasks {
			ids[i] = t.id
		}
		readPending(b, ids, true, in.rows)
	}
	var lockWait time.Duration
	switch {
	case len(tasks) > 1 && t.handler.mustQueue():
		lockGroups(b, e.Name+"/"+t.handler.Route, groupQueueWait)
		lockWait = queuedLockWait
	case len(tasks) > 1:
		lockWait = groupLockWait
	}
	endClaim(b, e.Name, lockWait, old, &in.watermark)
	return b
}

// readUnfinished reads the pending rows of keys that are known and unfinished.
// It locks rows only to take one over, so that duplicates never get in the way
// of a renewal.
func (tr *transaction) readUnfinished(ctx context.Context, in *inbox) error {
	var ids []pg.ID
	for _, t := range tr.tasks {
		unfinished := !t.key.Fresh && !t.key.Differs && t.key.Ending == "" && !t.key.Placeholder
		if unfinished && t.lease == nil {
			ids = append(ids, t.id)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	ctx, cancel := tr.e.Bounded(ctx)
	defer cancel()
	read := func(lock bool) error {
		b := tr.e.DB.NewBatch()
		readPending(b, ids, lock, in.rows)
		return tr.tx.Send(ctx, b)
	}
	takesOver := func(t *task) bool { return t.mayTakeOver(in.rows[t.id]) }
	if err := read(false); err != nil || !slices.ContainsFunc(tr.tasks, takesOver) {
		return err
	}
	return read(true)
}
