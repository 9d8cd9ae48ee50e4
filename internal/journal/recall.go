package journal

import (
	"context"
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
}

// isOwn reports whether a memo or an effect is under the identity of a leased task.
func (r *Run) isOwn(scope, key, hop string) bool {
	task := r.Caller.Identity
	return !r.Caller.Lease.ID.IsZero() && task.Scope == scope && task.Key == key && task.Hop == hop
}

// foreignTask is the run's task, if it has one and this identity is not the task's own.
func (r *Run) foreignTask(scope, key, hop string) pg.ID {
	task := r.Caller.Identity
	if task.Key == "" || task.Scope == scope && task.Key == key && task.Hop == hop {
		return pg.ID{}
	}
	return schema.TaskID(r.Consumer, task)
}

// loadRecall is called with the recall's lock held.
func (r *Run) loadRecall(ctx context.Context) error {
	if r.recall.loaded {
		return nil
	}
	found := Recollection{Memos: map[pg.ID][]byte{}}
	if !r.Caller.Unrecorded {
		ctx, cancel := r.Borrow(ctx)
		defer cancel()
		var err error
		if found, err = readRecollection(ctx, r.DB, r.Consumer, r.Caller.Identity); err != nil {
			return err
		}
	}
	r.recall.loaded, r.recall.memos, r.recall.effects = true, found.Memos, finalRecords(found.Effects)
	if r.historyToRead(ctx) != nil {
		var calls []*Effect
		for _, record := range found.Effects {
			if found.Called[record.ID] {
				calls = append(calls, new(*record))
			}
		}
		r.noteHistory(r.Caller.Identity, calls)
	}
	return nil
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
func (r *Run) recallMemo(ctx context.Context, id semel.Identity, memo pg.ID) (value []byte, recalled bool, err error) {
	if !r.isOwn(id.Scope, id.Key, id.Hop) {
		return nil, false, nil
	}
	r.recall.mu.Lock()
	defer r.recall.mu.Unlock()
	if err := r.loadRecall(ctx); err != nil {
		return nil, false, err
	}
	value, known := r.recall.memos[memo]
	r.recall.memos[memo] = nil
	return value, value != nil || !known, nil
}

// recallRecord sets c.last, unless the record must be read.
func (c *call) recallRecord(ctx context.Context) (recalled bool, err error) {
	r := c.run
	c.unread = false
	if c.isUnwinding() || !r.isOwn(c.want.Scope, c.want.Key, c.want.Hop) {
		return false, nil
	}
	r.recall.mu.Lock()
	defer r.recall.mu.Unlock()
	if err := r.loadRecall(ctx); err != nil {
		return false, err
	}
	record, known := r.recall.effects[c.want.ID]
	r.recall.effects[c.want.ID] = nil
	switch {
	case record != nil:
		c.last = record
		r.noteDecided(record)
	case !known && c.mayGoUnread():
		c.last, c.unread = new(c.want), true
	}
	return record != nil || c.unread, nil
}

// mayGoUnread is false where the intent's own check is not enough, or comes too late.
// It looks under no former name, a limit's turn is taken before it, and it does not
// know a parallel call of this run from an open effect.
func (c *call) mayGoUnread() bool {
	c.run.mu.Lock()
	defer c.run.mu.Unlock()
	return len(c.formerIDs) == 0 && c.Limit == Limit{} && len(c.run.active) == 1
}
