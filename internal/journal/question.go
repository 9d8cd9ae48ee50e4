package journal

import (
	"bytes"
	"context"
	"fmt"
	"maps"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
)

// ErrOtherRequest says that a request's key is still bound to the content of one that failed.
var ErrOtherRequest = fmt.Errorf("%w, by a request that failed", semel.ErrConflict)

// A memo is the answer to a question. These are the two cases in which a later run
// asks another, and must not be given that answer.

// reconsider forgets a memo whose question has changed, as when a prompt was mended, and the
// memos after it. It does so only after a failed attempt, and only if nothing has acted on them.
func (m remembering) reconsider(ctx context.Context) error {
	r := m.run
	if m.Question == nil || !r.Caller.AfterFailure {
		return nil
	}
	r.recall.mu.Lock()
	defer r.recall.mu.Unlock()
	if earlier := r.recall.asked[m.step].question; earlier == nil || bytes.Equal(earlier, m.Question) {
		return nil
	}
	r.recall.asked[m.step] = asked{}
	var used []pg.ID // By another branch of this run.
	for id, value := range r.recall.memos {
		if value == nil && id != m.step {
			used = append(used, id)
		}
	}
	bounded, cancel := r.Borrow(ctx)
	defer cancel()
	forgotten, err := forgetFrom(bounded, r.DB, r.holder(), m.step, used)
	if err != nil {
		r.recall.memos[m.step] = nil
		return err
	}
	maps.DeleteFunc(r.recall.memos, func(id pg.ID, _ []byte) bool { return forgotten[id] })
	maps.DeleteFunc(r.recall.asked, func(id pg.ID, _ asked) bool { return forgotten[id] })
	r.replay.forget(forgotten)
	if len(forgotten) > 0 {
		r.askedAgain.Store(true)
	}
	return nil
}

// dropOtherRequest is for a request whose key was used for other content, by one that failed.
// The key stays with that content while an act stands. Otherwise its journal goes.
func (r *Run) dropOtherRequest(ctx context.Context, j *taskJournal) error {
	if !j.hasMemoOfOtherThan(r.Caller.Request) {
		return nil
	}
	if acts := j.acts(); len(acts) > 0 {
		id := r.Caller.Identity
		err := halt{semel.Permanent(fmt.Errorf("semel: key %q: %w, and its %s stands", id.Key, ErrOtherRequest, acts[0].Name))}
		r.setBlock(block{step: r.Caller.Lease.ID, scope: id.Scope, key: id.Key, err: err})
		return err
	}
	ctx, cancel := r.Borrow(ctx)
	defer cancel()
	j.memos.rows, j.failures.rows = nil, nil
	return forgetAll(ctx, r.DB, r.holder())
}

func (j *taskJournal) hasMemoOfOtherThan(request []byte) bool {
	for _, memo := range j.memos.rows {
		if request != nil && memo.Fields.Request != nil && !bytes.Equal(memo.Fields.Request, request) {
			return true
		}
	}
	return false
}

func (p *replay) hasFixed(step, within pg.ID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, fixed := p.fixed[place{step: step, within: within}]
	return fixed
}

func (p *replay) forget(failures map[pg.ID]bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.fixed, func(_ place, record failureRecord) bool { return failures[record.ID] })
}
