package recovery

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema"
)

const (
	// beatEvery is how often a worker beats while it works, and so the most that a loss can take unnoticed.
	beatEvery = time.Second
	// trailingBeats follow the last work, whose commit or ack may come after the first of them.
	trailingBeats = 2
	// idleCheck is for a pooler, behind which another server brings no new session.
	idleCheck = 30 * time.Second
	stepWait  = 15 * time.Second
	// deniedRetry is how soon a mirror that has never answered is tried again.
	deniedRetry = 10 * time.Minute
	remindEvery = time.Minute
	// mirrorPatience is how long messages wait for a mirror that does not answer, when Postgres may
	// have gone back. It outlasts an election. Calls wait for good, since a second one has no key to tell it by.
	mirrorPatience = 30 * time.Second
)

// Watch beats for one copy of a worker, and knows of the losses on its schema.
type Watch struct {
	Site
	Logger *slog.Logger
	// Identify gives a message the identity that its task has.
	Identify func(schema.Message) (semel.Identity, error)

	beatsOwed atomic.Int32
	last      atomic.Pointer[check]
	steps     singleflight.Group
	rootsOwed pace.Alarm

	// The rest belongs to step, of which one runs at a time.
	mirrorWorked         bool
	mirrorDenied         bool
	mirrorFailures       int
	mirrorRetry, alarmed time.Time
	// compared is Postgres as of the last check that read the mirror.
	compared Timeline
}

// check is the result of one step.
type check struct {
	losses []Loss
	at     time.Time
	// sessions is how many connections the pool had opened before it.
	sessions int64
	// blindSince is set while Postgres may have gone back since it was last compared with the mirror.
	blindSince time.Time
}

func (c *check) lossList() []Loss {
	if c == nil {
		return nil
	}
	return c.losses
}

func (c *check) isBlind() bool { return c != nil && !c.blindSince.IsZero() }

func (c *check) awaitsMirror() bool { return time.Since(c.blindSince) < mirrorPatience }

// Run beats until ctx ends, and once more for the last work.
func (w *Watch) Run(ctx context.Context) {
	noting := pace.NewGroup(ctx)
	defer noting.Stop()
	noting.Go(w.keepNotingRoots)
	w.Worked()
	pace.Repeat(ctx, 0, func() time.Duration {
		if w.beatsOwed.Load() > 0 || !w.current(w.last.Load(), idleCheck) {
			_ = w.stepOnce(ctx, true) // The worker reports an outage of Postgres.
		}
		return beatEvery
	})
	if w.beatsOwed.Load() > 0 && w.JetStream.Conn().IsConnected() {
		last, cancel := context.WithTimeout(context.WithoutCancel(ctx), brokerWait)
		defer cancel()
		_ = w.stepOnce(last, true)
	}
}

// Worked says that something was committed, or is about to be.
func (w *Watch) Worked() { w.beatsOwed.Store(trailingBeats) }

// Alarmed reports whether a loss waits for an operator, as of the last check.
func (w *Watch) Alarmed() bool { return slices.ContainsFunc(w.last.Load().lossList(), unrecovered) }

func unrecovered(l Loss) bool { return !l.Recovered }

func (w *Watch) sessions() int64 { return w.DB.Pool().Stat().NewConnsCount() }

// current is false once the pool has opened a session, which may be on another server.
func (w *Watch) current(c *check, maxAge time.Duration) bool {
	return c != nil && c.sessions == w.sessions() && time.Since(c.at) < maxAge
}

// check returns one that covers all sessions so far, and is younger than maxAge.
func (w *Watch) check(ctx context.Context, maxAge time.Duration) (*check, error) {
	sessions, oldest := w.sessions(), time.Now().Add(-maxAge)
	for { // At most twice: a step that was already under way may have begun too early.
		c := w.last.Load()
		if c != nil && c.sessions >= sessions && c.at.After(oldest) {
			return c, nil
		}
		if err := w.stepOnce(ctx, false); err != nil {
			return nil, err
		}
	}
}

// stepOnce joins the step that is under way, or starts one.
func (w *Watch) stepOnce(ctx context.Context, mayBeat bool) error {
	done := w.steps.DoChan("", func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepWait)
		defer cancel()
		return nil, w.step(ctx, mayBeat)
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (w *Watch) step(ctx context.Context, mayBeat bool) error {
	c := &check{at: time.Now(), sessions: w.sessions()}
	// The first beat comes before the first task, so that there is one to go back to.
	last := w.last.Load()
	beat := last == nil || (mayBeat && w.beatsOwed.Load() > 0)
	var timeline Timeline
	err := ErrMirror
	if (time.Now().After(w.mirrorRetry) || last.isBlind()) && w.JetStream.Conn().IsConnected() {
		timeline, err = w.compareOrBeat(ctx, beat)
		w.noteMirror(err)
	} else if !w.mirrorWorked {
		w.beatsOwed.Store(0)
	}
	if err == nil || timeline.Beat > 0 { // The mirror was read, even if it could not be written.
		w.compared = timeline
	}
	if errors.Is(err, ErrMirror) { // Others' findings still count.
		timeline, err = LoadTimeline(ctx, w.DB, w.Name)
	}
	if err != nil {
		return err
	}
	// A server that has kept running, with the table that was compared, has lost nothing.
	mayBeOlder := timeline.Server != w.compared.Server || timeline.Beat < w.compared.Beat
	hasMirror := w.mirrorWorked || timeline.HadMirror && !w.mirrorDenied
	if mayBeOlder && hasMirror {
		c.blindSince = cmp.Or(cmp.Or(last, c).blindSince, c.at)
	}
	c.losses = timeline.Losses
	w.last.Store(c)
	w.sound(c.losses)
	if slices.ContainsFunc(c.losses, w.unnoted) {
		w.rootsOwed.Ring(0)
	}
	return nil
}

func (w *Watch) compareOrBeat(ctx context.Context, beat bool) (Timeline, error) {
	if !beat {
		reading, err := w.Compare(ctx)
		if err != nil {
			return Timeline{}, err
		}
		if reading.Mirrored && !reading.Behind {
			return reading.Timeline, nil
		}
	}
	w.beatsOwed.Store(max(w.beatsOwed.Load()-1, 0))
	timeline, err := w.Beat(ctx)
	if errors.Is(err, errOvertaken) { // That copy's beat is as recent as this one.
		return timeline, nil
	}
	if err != nil {
		w.Worked()
	}
	return timeline, err
}

// noteMirror backs off from a mirror that fails, so that work does not wait for it.
func (w *Watch) noteMirror(err error) {
	if err == nil {
		w.mirrorWorked, w.mirrorFailures = true, 0
	}
	if !errors.Is(err, ErrMirror) {
		return
	}
	w.mirrorFailures++
	w.mirrorDenied = w.mirrorDenied || isDenied(w.JetStream.Conn().LastError())
	longest := deniedRetry
	if w.mirrorWorked {
		longest = 5 * time.Second
	}
	w.mirrorRetry = time.Now().Add(pace.Nth(min(longest, 10*time.Second)/2, longest, w.mirrorFailures))
	if w.mirrorFailures == 1 {
		w.Logger.Warn("semel: a loss of commits in Postgres would not be noticed for now", "error", err)
	}
}

func (w *Watch) sound(losses []Loss) {
	i := slices.IndexFunc(losses, unrecovered)
	switch {
	case i < 0:
		w.alarmed = time.Time{}
	case time.Since(w.alarmed) >= remindEvery:
		w.alarmed = time.Now()
		w.Logger.Error("semel: Postgres has lost commits, and tasks that were acked may be gone; no outside call is made until you run `semel recover`",
			"noticed_by", losses[i].Consumer, "last_surviving_beat", losses[i].SurvivedAt)
	}
}

// Task is what Admit needs to know of one.
type Task struct {
	semel.Identity
	StoredAt time.Time
}

func rootOf(id semel.Identity) string { return cmp.Or(id.Root, id.Key) }

// Check returns once all of the pool's sessions have been compared with the mirror, or that has failed.
func (w *Watch) Check(ctx context.Context) {
	c, err := w.check(ctx, 2*idleCheck)
	for err == nil && c.awaitsMirror() && pace.Sleep(ctx, beatEvery/4) {
		c, err = w.check(ctx, beatEvery)
	}
}

// Admit is called before tasks run, and reports whether one of them may have run in lost commits. It
// notes the roots of those that are older than a loss, so that what they send is known to be old too.
func (w *Watch) Admit(ctx context.Context, count int, task func(i int) Task) (mayBeLost bool, err error) {
	w.Worked()
	c, err := w.check(ctx, 2*idleCheck)
	if err != nil || len(c.losses) == 0 {
		return err == nil && c.awaitsMirror(), err
	}
	var old, younger []OldRoot
	for i := range count {
		t := task(i)
		root := OldRoot{Scope: t.Scope, Key: rootOf(t.Identity), StoredAt: t.StoredAt}
		switch {
		case t.Validate() != nil:
		case gapAfter(c.losses, t.StoredAt) != nil:
			old = append(old, root)
		case gapAfter(c.losses, t.StoredAt.Add(-w.Retention)) != nil: // After that, a key that comes again is new.
			younger = append(younger, root)
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepWait)
	defer cancel()
	switch {
	case len(old) > 0:
		return true, RecordOldRoots(ctx, w.DB, old)
	case c.awaitsMirror(), w.mayYetBeOld(c.losses):
		return true, nil
	case len(younger) > 0:
		return anyOldRoot(ctx, w.DB, younger)
	}
	return false, nil
}

// mayYetBeOld is true until the old roots are all known.
func (w *Watch) mayYetBeOld(losses []Loss) bool {
	return slices.ContainsFunc(losses, unrecovered) || slices.ContainsFunc(losses, w.unnoted)
}

// Gap implements [journal.Watch].
func (w *Watch) Gap(ctx context.Context, task semel.Identity, storedAt time.Time) (*journal.Gap, error) {
	w.Worked()
	losses, err := w.lossesBeforeCall(ctx)
	if err != nil || len(losses) == 0 {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepWait)
	defer cancel()
	rootStoredAt, err := oldRootTime(ctx, w.DB, task.Scope, rootOf(task))
	if !rootStoredAt.IsZero() && rootStoredAt.Before(storedAt) {
		storedAt = rootStoredAt
	}
	gap := gapAfter(losses, storedAt)
	if gap == nil && err == nil && w.mayYetBeOld(losses) {
		err = journal.ErrCallsStopped
	}
	return gap, err
}

func (w *Watch) lossesBeforeCall(ctx context.Context) ([]Loss, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*stepWait)
	defer cancel()
	switch c, err := w.check(ctx, beatEvery); {
	case err != nil:
		return nil, err
	case c.isBlind():
		return nil, journal.ErrUnchecked
	default:
		return c.losses, nil
	}
}

// gapAfter spans the losses that were noticed after a message was stored, or is nil.
func gapAfter(losses []Loss, storedAt time.Time) *journal.Gap {
	var gap *journal.Gap
	for _, l := range losses {
		if storedAt.After(l.BrokerTime) {
			continue
		}
		from := cmp.Or(l.SurvivedAt, time.Unix(0, 0))
		if gap == nil {
			gap = &journal.Gap{From: from}
		}
		if from.Before(gap.From) {
			gap.From = from
		}
		gap.Until = l.NoticedAt // Losses come in the order in which they were noticed.
	}
	return gap
}
