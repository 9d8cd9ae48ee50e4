package journal

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// recall is what the ledger held for a task when its run first asked. It spares
// each memo and effect a read of its own.
//
// It decides only what cannot go stale. A stored memo and a final outcome are
// replayed from it. What it lacks is taken for new, and the write that follows
// checks that: a memo is stored only if it has no value, and see [Intent.Unread].
type recall struct {
	mu     sync.Mutex
	loaded bool
	// An entry is nil if it must be read, as each must once it has been asked for.
	memos   map[pg.ID][]byte
	effects map[pg.ID]*Effect
	// questions has those of the memos that have one.
	questions map[pg.ID][]byte
	// rejections has the errors that calls were rejected with, where a failure has kept them.
	rejections map[pg.ID]failureRecord
}

// isOwn reports whether a memo or an effect is under the identity of a leased task.
func (r *Run) isOwn(scope, key, hop string) bool {
	task := r.Caller.Identity
	return r.isTask() && task.Scope == scope && task.Key == key && task.Hop == hop
}

// foreignTask is the run's task, if it has one and this identity is not the task's own.
func (r *Run) foreignTask(scope, key, hop string) pg.ID {
	task := r.Caller.Identity
	if task.Key == "" || task.Scope == scope && task.Key == key && task.Hop == hop {
		return pg.ID{}
	}
	return schema.TaskID(r.Consumer, task)
}

// Load reads the task's journal, unless a step has done so or the run is closed.
func (r *Run) Load(ctx context.Context) error {
	if r.Usable() != nil {
		return nil
	}
	return r.load(ctx)
}

func (r *Run) load(ctx context.Context) error {
	r.recall.mu.Lock()
	defer r.recall.mu.Unlock()
	if r.recall.loaded {
		return nil
	}
	found, err := r.recollect(ctx)
	if err == nil {
		found, err = r.dropOtherRequest(ctx, found)
	}
	if errors.Is(err, ErrOtherRequest) {
		return err
	}
	if err == nil {
		err = r.adoptFailures(ctx, found.Failures)
	}
	if err != nil {
		return r.Interrupt(semel.Definite(fmt.Errorf("semel: read the journal of key %q: %w", r.Caller.Identity.Key, err)))
	}
	r.recall.loaded, r.recall.memos, r.recall.effects = true, found.Memos, finalRecords(found.Effects)
	r.recall.questions, r.recall.rejections = found.Questions, rejectionsIn(found.Failures)
	r.owed.load(found.Acts, found.Failures)
	var calls []*Effect
	for _, record := range found.Effects {
		if found.Called[record.ID] {
			calls = append(calls, new(*record))
		}
	}
	r.noteHistory(r.Caller.Identity, calls)
	return nil
}

func (r *Run) recollect(ctx context.Context) (recollection, error) {
	if r.Caller.Unrecorded {
		return recollection{Memos: map[pg.ID][]byte{}}, nil
	}
	ctx, cancel := r.Borrow(ctx)
	defer cancel()
	return readRecollection(ctx, r.DB, r.holder(), r.Caller.Request)
}

func rejectionsIn(failures []failureRecord) map[pg.ID]failureRecord {
	rejections := map[pg.ID]failureRecord{}
	for _, record := range failures {
		if errors.Is(replayOf(record), ErrRejected) {
			rejections[record.At.step] = record
		}
	}
	return rejections
}

// rejection is the error of a rejected call. That is final, so it stays as the call gave it,
// also if the run did not go on from it.
func (c *call) rejection(r *Effect) error {
	c.run.recall.mu.Lock()
	defer c.run.recall.mu.Unlock()
	if record, kept := c.run.recall.rejections[c.at.step]; kept {
		return replayOf(record)
	}
	return semel.Permanent(c.errorf("%w: %s", ErrRejected, r.Error))
}

// finalRecords has an entry for every record, and keeps those that can be replayed.
func finalRecords(records []*Effect) map[pg.ID]*Effect {
	byID, bytes := make(map[pg.ID]*Effect, len(records)), 0
	for _, record := range records {
		byID[record.ID] = nil
		bytes += len(record.Input) + len(record.Output)
		isFinal := record.State == EffectDone || record.State == EffectRejected
		if isFinal && bytes <= MaxRecalled {
			byID[record.ID] = record
		}
	}
	return byID
}

// recallMemo returns a memo's value, or nil for none, unless the memo must be read.
func (r *Run) recallMemo(id semel.Identity, memo pg.ID) (value []byte, recalled bool) {
	if !r.isOwn(id.Scope, id.Key, id.Hop) {
		return nil, false
	}
	r.recall.mu.Lock()
	defer r.recall.mu.Unlock()
	value, known := r.recall.memos[memo]
	r.recall.memos[memo] = nil
	return value, value != nil || !known
}

// recallRecord sets c.last, unless the record must be read.
func (c *call) recallRecord() (recalled bool) {
	r := c.run
	c.unread = false
	if c.isUnwinding() || !r.isOwn(c.want.Scope, c.want.Key, c.want.Hop) {
		return false
	}
	r.recall.mu.Lock()
	defer r.recall.mu.Unlock()
	record, known := r.recall.effects[c.want.ID]
	r.recall.effects[c.want.ID] = nil
	switch {
	case record != nil:
		c.last = record
		r.noteDecided(record)
	case !known && c.mayGoUnread():
		c.last, c.unread = new(c.want), true
	}
	return record != nil || c.unread
}

// mayGoUnread is false where the intent's own check is not enough, or comes too late.
// It looks under no former name, a limit's turn is taken before it, and it does not
// know a parallel call of this run from an open effect. The guard comes before it too.
func (c *call) mayGoUnread() bool {
	c.run.mu.Lock()
	defer c.run.mu.Unlock()
	return len(c.formerIDs) == 0 && c.Limit == Limit{} && len(c.run.active) == 1 && c.run.owed.first() == ""
}
