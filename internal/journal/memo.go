package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
)

// Memo is one use of a memo, under the identity of its context.
type Memo struct {
	Name  string
	Limit Limit
	// Make calls the user's function, and Encode then returns what to store of it.
	Make   func(ctx context.Context) error
	Encode func() ([]byte, error)
	// Transact, if set, takes the place of Make. Its writes commit with the value.
	Transact func(ctx context.Context, tx pgx.Tx) error
	// Question, if set, is a hash of what the value answers.
	Question []byte
	// Read is given the value that stands.
	Read func(stored []byte) error

	// overlapped, if set, reports whether another memo of its name has been under way beside it.
	overlapped func() bool
}

// remembering is a Memo under way.
type remembering struct {
	Memo
	run  *Run
	id   semel.Identity
	step pg.ID
	at   place
	// began is when its function was about to be called, or to wait for its limit.
	began time.Time
}

// Remember replays a memo, or makes and stores it.
func (r *Run) Remember(ctx context.Context, memo Memo) error {
	id := semel.FromContext(ctx)
	m := remembering{Memo: memo, run: r, id: id, step: MemoID(r.Consumer, id, memo.Name)}
	end, err := r.begin(ctx, m.step, r.LeaseLength)
	if err != nil {
		return err
	}
	defer end()
	if m.at, err = r.beginTry(ctx, m.step); err != nil {
		return err
	}
	r.owed.reach(m.step)
	if err := r.goOn(ctx, m.step); err != nil {
		return err
	}

	stored, err := m.stored(ctx)
	if err != nil {
		return m.unavailable(err)
	}
	m.began = time.Now()
	switch {
	case stored != nil:
		r.noteReplayed(m.step)
		if r.waits != nil {
			r.waits.heard.replayed(m.step)
		}
	case m.Transact != nil:
		stored, err = m.commit(ctx)
	default:
		stored, err = m.makeAndStore(ctx)
	}
	if err != nil {
		return err
	}
	return m.deliver(ctx, stored)
}

func (m remembering) makeAndStore(ctx context.Context) ([]byte, error) {
	fresh, err := m.make(ctx)
	if err != nil {
		return nil, m.failed(ctx, err)
	}
	probe.At(ctx, probe.Event{Step: probe.BeforeMemo, Identity: m.id, Name: m.Name})
	memo, stored := m.newMemo(fresh), fresh
	// The end of a stream tells its reader that it is stored.
	if m.run.mayGoOnUnwaited(ctx, m.id.Scope, m.id.Key, m.id.Hop) && !m.run.hasShown() {
		err = m.sendUnwaited(ctx, *memo)
	} else if stored, err = m.store(ctx, memo); err != nil {
		err = m.unavailable(err)
	}
	if err != nil {
		return nil, err
	}
	m.noteMade(ctx)
	return stored, nil
}

// store returns the value that stands once the memo has been written.
func (m remembering) store(ctx context.Context, memo *NewMemo) ([]byte, error) {
	if err := m.run.putMemo(ctx, memo); err != nil {
		return nil, err
	}
	return m.standing(ctx, memo)
}

func (m remembering) newMemo(value []byte) *NewMemo {
	memo := &NewMemo{ID: m.step, Identity: m.id, Name: m.Name, Value: value, Question: m.Question, began: m.began}
	memo.overlapped = m.overlapped != nil && m.overlapped()
	// It may answer a failure that the next run tries again, and must not land in the midst of that run.
	if m.run.hasMetFailure() {
		memo.lease = m.run.Caller.Lease
	}
	if m.foreignTask().IsZero() {
		memo.Request = m.run.Caller.Request
	}
	return memo
}

func (m remembering) kind() string {
	if m.Transact != nil {
		return "transaction"
	}
	return "memo"
}

func (m remembering) title() string { return m.kind() + " " + m.Name }

func (m remembering) traced(ctx context.Context, fn func(context.Context) error) (err error) {
	ctx, span := m.run.Telemetry.StartStep(ctx, m.kind(), m.Name)
	outcome := EffectFailed
	defer func() { telemetry.End(span, string(outcome), err) }()
	if err = fn(ctx); err == nil {
		outcome = EffectDone
	}
	return err
}

// failed returns the error for the handler of a memo that was not made.
func (m remembering) failed(ctx context.Context, err error) error {
	switch err = cutShort(ctx, err); {
	case m.run.isOwnCancel(ctx, err):
		return m.run.noteCancelled(ctx, m.at, m.title(), err)
	case Halts(err):
		return err
	}
	return m.run.noteFailure(ctx, m.at, m.title(), err)
}

// stored returns the memo's value, or nil if it has none.
func (m remembering) stored(ctx context.Context) ([]byte, error) {
	if err := m.reconsider(ctx); err != nil {
		return nil, err
	}
	if value, recalled := m.run.recallMemo(m.id, m.step); recalled {
		return value, nil
	}
	return m.read(ctx)
}

func (m remembering) read(ctx context.Context) ([]byte, error) {
	ctx, cancel := m.run.Borrow(ctx)
	defer cancel()
	return readMemo(ctx, m.run.DB, m.step, m.foreignTask())
}

func (m remembering) foreignTask() pg.ID { return m.run.foreignTask(m.id.Scope, m.id.Key, m.id.Hop) }

func (m remembering) make(ctx context.Context) ([]byte, error) {
	if err := m.refusal(ctx); err != nil {
		return nil, err
	}
	// A step that fails under a cancelled context may be tried again, so no memo there may answer it.
	if errors.Is(ctx.Err(), context.Canceled) {
		return nil, notTaken(ctx, m.title())
	}
	turn, err := m.takeTurn(ctx)
	if err != nil {
		return nil, err
	}
	var failure error
	defer func() { turn.end(ctx, failure) }()
	inside, frame := withFrame(turn.within(ctx), m.at)
	inside, written := m.run.Caller.Progress.Begin(inside, m.step)
	if failure = probe.Failure(ctx, probe.Event{Identity: m.id, Name: m.Name}); failure == nil {
		failure = m.traced(inside, m.Make)
	}
	frame.failed.Store(failure != nil)
	if err := m.run.unsettled(m.id); err != nil {
		return nil, halt{m.errorf("not stored: %w", err)}
	}
	if why := frame.withheld.Load(); why != nil {
		return nil, halt{m.errorf("not stored: %w", *why)}
	}
	if failure != nil {
		m.run.withdrawProgress(ctx, written, failure)
		return nil, m.errorf("%w", changedNothing(failure))
	}
	fresh, err := m.Encode()
	if err != nil {
		written.Withdraw()
		return nil, semel.Permanent(m.errorf("%w", err))
	}
	return fresh, m.keepProgress(ctx, written, fresh)
}

func (m remembering) refusal(ctx context.Context) error {
	err := m.run.unsettled(m.id)
	if err == nil {
		err = m.run.refusal(ctx, m.step, m.id.Scope, m.id.Key)
	}
	if err != nil {
		return halt{m.errorf("refused: %w", err)}
	}
	return nil
}

// takeTurn heeds pauses, and waits for the memo's limit. What has come to stand in its way meanwhile
// still stops it.
func (m remembering) takeTurn(ctx context.Context) (*turn, error) {
	if m.Limit.Name != "" && ctx.Err() != nil { // It is not the limit that has taken the time.
		return nil, m.errorf("%w", semel.Definite(context.Cause(ctx)))
	}
	turn, stop := m.run.mayCall(ctx, "", m.Limit)
	if stop != nil {
		stop.Err = m.errorf("%w", stop.Err)
		m.run.setBlock(block{step: m.step, scope: m.id.Scope, key: m.id.Key, kind: postponed, err: stop})
		return nil, stop
	}
	if turn == nil {
		return nil, nil
	}
	m.run.setBlock(block{step: m.step})
	if err := cmp.Or(m.run.unsettled(m.id), m.run.callersRefusal(ctx)); err != nil {
		turn.end(ctx, nil)
		return nil, halt{m.errorf("refused: %w", err)}
	}
	return turn, nil
}

// changedNothing marks an error that leaves doubt as definite: a memo's function
// may always be called again.
func changedNothing(err error) error {
	if class, _ := semel.Classify(err); class == semel.Unclassified || class == semel.ClassUnknown {
		return semel.Definite(err)
	}
	return err
}

// standing returns the value that stands after a write, which is a twin's if that came first.
func (m remembering) standing(ctx context.Context, memo *NewMemo) ([]byte, error) {
	if !memo.Stored || !m.foreignTask().IsZero() { // Reading it records the caller.
		return m.read(ctx)
	}
	return memo.Value, nil
}

func (m remembering) noteMade(ctx context.Context) {
	m.run.noteStep(ctx)
	probe.At(ctx, probe.Event{Step: probe.AfterMemo, Identity: m.id, Name: m.Name})
}

func (m remembering) deliver(ctx context.Context, stored []byte) error {
	if schema.IsErased(stored) { // Made anew, it could lead to a call that has been made under another label.
		return semel.Permanent(m.errorf("%w", semel.ErrErased))
	}
	m.run.noteStanding(ctx, m.step, m.Transact != nil)
	if m.run.noteAnswered(ctx, m.step) {
		err := halt{semel.Permanent(m.errorf("it is used twice in one run; give each use its own name"))}
		m.run.setBlock(block{step: pg.NewToken(), scope: m.id.Scope, key: m.id.Key, err: err}) // No later step lifts it.
		return err
	}
	if err := m.run.Caller.Progress.Stands(ctx, m.step, stored); err != nil {
		return m.unavailable(err)
	}
	err := m.Read(stored)
	switch {
	case isMisread(err):
		stop := &Stop{State: schema.Held, Reason: schema.ReasonMisread, Err: m.errorf("%w", err)}
		m.run.setBlock(block{step: m.step, scope: m.id.Scope, key: m.id.Key, err: stop})
		return stop
	case err != nil:
		return semel.Permanent(m.errorf("the stored value does not decode: %w", err))
	}
	m.run.setBlock(block{step: m.step})
	return nil
}

func (m remembering) unavailable(err error) error {
	return m.run.Interrupt(semel.Definite(m.errorf("%w", err)))
}

func (m remembering) errorf(format string, args ...any) error {
	return fmt.Errorf("semel: %s of key %q: %w", m.title(), m.id.Key, fmt.Errorf(format, args...))
}
