package journal

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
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
	// journal is what was read, until the run gives it up.
	journal *taskJournal
	// An entry is nil if it must be read, as each must once it has been asked for.
	memos   map[pg.ID][]byte
	effects map[pg.ID]*Effect
	// asked has an entry for each memo, and questions the question of each.
	asked     map[pg.ID]asked
	questions map[string]bool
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
	journal, err := r.readJournal(ctx)
	if err == nil {
		err = r.dropOtherRequest(ctx, journal)
	}
	if errors.Is(err, ErrOtherRequest) {
		return err
	}
	failures := journal.failureRecords()
	if err == nil {
		err = r.adoptFailures(ctx, failures)
	}
	if err != nil {
		return r.Interrupt(semel.Definite(fmt.Errorf("semel: read the journal of key %q: %w", r.Caller.Identity.Key, err)))
	}
	r.recall.adopt(journal, failures)
	r.owed.load(journal.acts(), failures)
	r.noteHistory(r.Caller.Identity, journal.madeCalls())
	if r.waits != nil {
		r.waits.adopt(journal)
	}
	return nil
}

func (r *Run) readJournal(ctx context.Context) (*taskJournal, error) {
	if r.Caller.Unrecorded {
		return new(taskJournal), nil
	}
	journal := r.recent.take(r.Caller.Lease.ID)
	ctx, cancel := r.Borrow(ctx)
	defer cancel()
	return journal, journal.update(ctx, r.DB, r.holder(), r.waits != nil, r.Caller.Progress.Look)
}

func (c *recall) adopt(j *taskJournal, failures []failureRecord) {
	c.loaded, c.journal, c.rejections = true, j, rejectionsIn(failures)
	c.memos, c.asked, c.questions, c.effects = map[pg.ID][]byte{}, map[pg.ID]asked{}, map[string]bool{}, map[pg.ID]*Effect{}
	for id, memo := range j.memos.rows {
		c.memos[id], c.asked[id], c.questions[string(memo.Fields.question)] = memo.Value, memo.Fields.asked, true
	}
	for id, call := range j.calls.rows {
		c.effects[id] = nil
		if record := call.Fields.Effect; call.Whole && (record.State == EffectDone || record.State == EffectRejected) {
			record.Output = call.Value
			c.effects[id] = &record
		}
	}
}

func (j *taskJournal) failureRecords() (records []failureRecord) {
	for _, failure := range j.failures.inOrder() {
		record := failure.Fields
		record.Followers = slices.Clip(record.Followers) // The run adds to them.
		records = append(records, record)
	}
	return records
}

// madeCalls returns the task's own calls that did or may have done something, oldest first.
func (j *taskJournal) madeCalls() (calls []*Effect) {
	for _, call := range j.calls.inOrder() {
		if call.Fields.IsMade {
			calls = append(calls, &call.Fields.Effect)
		}
	}
	return calls
}

// acts returns what a run must reach, in the order in which it began.
func (j *taskJournal) acts() (acts []act) {
	for id, row := range j.calls.rows {
		if call := row.Fields; call.IsOwed {
			name := fmt.Sprintf("effect %s (%s)", call.Name, call.Label)
			acts = append(acts, act{ID: id, Name: name, Inside: call.Inside, IsOpen: call.State != EffectDone, began: row.created})
		}
	}
	for id, row := range j.memos.rows {
		if memo := row.Fields; memo.IsOwed {
			acts = append(acts, act{ID: id, Name: "transaction " + memo.Name, Inside: memo.Inside, began: row.created})
		}
	}
	for id, row := range j.waits.rows {
		if sent := row.Fields; sent.IsOwed {
			acts = append(acts, act{ID: id, Name: string(sent.Kind) + " " + sent.Name, Inside: sent.Inside, began: row.created})
		}
	}
	slices.SortFunc(acts, func(a, b act) int { return a.began.Compare(b.began) })
	return acts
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

// recallMemo returns a memo's value, or nil for none, unless the memo must be read.
func (r *Run) recallMemo(id semel.Identity, memo pg.ID) (value []byte, recalled bool) {
	if !r.isOwn(id.Scope, id.Key, id.Hop) {
		return nil, false
	}
	r.recall.mu.Lock()
	defer r.recall.mu.Unlock()
	value, known := r.recall.memos[memo]
	r.recall.memos[memo] = nil
	return bytes.Clone(value), value != nil || !known
}

func (c *recall) askedBy(memo pg.ID) (a asked, stored bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	a, stored = c.asked[memo]
	return a, stored
}

func (c *recall) hasAnswerTo(question []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.questions[string(question)]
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
		c.last, record.Output = record, bytes.Clone(record.Output)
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
