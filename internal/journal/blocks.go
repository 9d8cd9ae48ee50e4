package journal

import (
	"context"
	"errors"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// block is an effect or a memo that keeps the run from finishing, whatever the
// handler makes of its error. It stands until the same step is tried again.
type block struct {
	step       pg.ID
	scope, key string
	kind       blockKind
	err        error
	// behind is the effect for whose sake a refused one was refused.
	behind pg.ID
	// heldRecord is set if this run has held the effect as a repeat of that one.
	heldRecord pg.ID
}

type blockKind int

const (
	// unsettled is a step that is unknown, held or paused. It stops the key's other
	// effects and new memos.
	unsettled blockKind = iota
	// refused is an effect that was turned away for the sake of an open or unreached
	// one. It stops no other effect, since one of them may be that one.
	refused
	// postponed is a step that must wait for its limit or for an operator's pause. It stops only what has not
	// begun: if parallel steps lost their answers to it, no run would get further.
	postponed
)

func (b block) isOf(scope, key string) bool { return b.scope == scope && b.key == key }

// forbidsRerun is true of a transaction that the user's code has ended, whose writes a rerun would repeat.
func (b block) forbidsRerun() bool {
	stop, stopped := errors.AsType[*Stop](b.err)
	return stopped && stop.Reason == schema.ReasonTxEnded
}

// setBlock replaces the step's block. One with no error only removes it.
func (r *Run) setBlock(with block) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.blocks = slices.DeleteFunc(r.blocks, func(b block) bool { return b.step == with.step })
	if with.err != nil {
		r.blocks = append(r.blocks, with)
	}
}

// blockFor returns the block of the given kind that keeps a step from going on,
// if there is one. A step that blocks others may itself always be tried again.
func (r *Run) blockFor(kind blockKind, step pg.ID, scope, key string) (first block) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		switch {
		case b.kind != kind:
		case b.step == step:
			return block{}
		case first.err == nil && b.isOf(scope, key):
			first = b
		}
	}
	return first
}

// unsettled returns an error that an effect of the key has given this run, if
// one still stands.
func (r *Run) unsettled(id semel.Identity) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.blocks {
		if b.kind != postponed && b.isOf(id.Scope, id.Key) {
			return b.err
		}
	}
	return nil
}

// refusal says why the run may start no new call or memo now.
func (r *Run) refusal(ctx context.Context, step pg.ID, scope, key string) error {
	err := r.blockFor(postponed, step, scope, key).err
	if err == nil {
		return r.callersRefusal(ctx)
	}
	Withhold(ctx, err)
	return err
}

func (r *Run) callersRefusal(ctx context.Context) error {
	if r.Caller.Refusal == nil {
		return nil
	}
	err := r.Caller.Refusal(ctx)
	if err != nil {
		Withhold(ctx, err)
	}
	return err
}

var errRefusedEarly = errors.New("an effect was refused for the sake of another, which has been settled since")

// Blockage decides how the task is parked. An effect that was refused counts
// only if no other says more, and costs nothing if its way is now clear.
func (r *Run) Blockage() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lost != nil && !slices.ContainsFunc(r.blocks, block.forbidsRerun) { // The others may follow from it.
		return r.lost
	}
	var stillRefused, waiting error
	for _, b := range r.blocks {
		switch {
		case b.kind == unsettled:
			return b.err
		case b.kind == postponed:
			waiting = b.err
		case !r.reached[b.behind]:
			stillRefused = b.err
		case waiting == nil:
			waiting = &Stop{State: schema.Retrying, Reason: schema.ReasonEffectUnknown, Err: errRefusedEarly, Wait: r.Backoff(1)}
		}
	}
	switch {
	case stillRefused != nil:
		return stillRefused
	case waiting != nil:
		return waiting
	}
	return r.outage
}
