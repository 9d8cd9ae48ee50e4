package queue

import (
	"context"
	"fmt"
	"time"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
)

// The time between two counts of the tasks that could start grows with what a count costs, from
// recountEvery to recountAtLatest. Only a count lets a full intake pull again.
const (
	recountEvery    = 250 * time.Millisecond
	recountAtLatest = 5 * time.Second
)

// skipEvery is how often the start of the intake is moved. Each move leaves a version of the consumer's row.
const skipEvery = time.Second

// placer gives copied messages their places. The copy that holds message 6 cannot
// know where message 5 is. But a message is acked only once it is in Postgres, so
// all up to the durable's ack floor are there, and can be placed in their order.
type placer struct {
	s      *Scheduler
	health pace.Health
	alarm  pace.Alarm
	// stuckSince is when messages began to wait with none being placed, and stuckAt the floor then.
	stuckSince        time.Time
	stuckAt           uint64
	recountAt, skipAt time.Time
}

func (p *placer) run(ctx context.Context) {
	poll := min(time.Second, p.s.Engine.Lease/2)
	// The server takes a moment to move the floor after an ack.
	pause := pace.NewBackoff(time.Millisecond, poll/4)
	p.alarm.Repeat(ctx, 0, func() time.Duration {
		wait := poll
		if p.s.intake.full() {
			wait = min(poll, max(time.Until(p.recountAt), recountEvery))
		}
		if p.s.Postgres.Err() != nil || p.s.Feed.Unreachable() != nil {
			return wait
		}
		placed, more, err := p.step(ctx)
		if ctx.Err() != nil || p.health.Set(err) != nil {
			return wait
		}
		if placed > 0 {
			pause.Reset()
		}
		if more {
			return pause.Next()
		}
		return wait
	})
}

// step places what it can, and reports whether more may be waiting.
func (p *placer) step(ctx context.Context) (placed int, more bool, err error) {
	s := p.s
	// The floor is read first, so that all below it are among the unplaced.
	before, err := s.Feed.Progress(ctx)
	if err != nil {
		return 0, false, fmt.Errorf("read the ack floor: %w", err)
	}
	bounded, cancel := s.Engine.Detached(ctx)
	defer cancel()
	unplaced, err := s.store.Unplaced(bounded)
	if err == nil && time.Now().After(p.skipAt) {
		p.skipAt, err = time.Now().Add(skipEvery), s.store.SkipPlaced(bounded, before.Acked+1)
	}
	if err == nil && unplaced.Unordered > 0 && s.OrderingKey != nil {
		return 0, true, s.order.takeOver(ctx, unplaced.Unordered)
	}
	if err != nil || unplaced.TopSequence == 0 {
		p.stuckSince = time.Time{}
		return 0, false, p.recount(ctx, 0, err)
	}
	horizon, err := p.horizon(ctx, before, unplaced)
	if err != nil {
		return 0, false, fmt.Errorf("find which messages may be placed: %w", err)
	}
	placed, err = p.place(ctx, horizon)
	if err == nil {
		err = p.checkStuck(before.Acked, placed)
	}
	return placed, true, p.recount(ctx, placed, err)
}

func (p *placer) place(ctx context.Context, h horizon) (placed int, err error) {
	for ctx.Err() == nil {
		bounded, cancel := p.s.Engine.Detached(ctx)
		done, err := p.s.store.Place(bounded, h)
		cancel()
		if err != nil {
			return placed, err
		}
		placed += done.Messages
		p.s.dispatcher.madeDue(done.Due)
		if done.Vacancies {
			p.s.due.alarm.Ring(0)
		}
		if done.Messages < maxPlaced {
			break
		}
	}
	return placed, nil
}

// horizon is usually the ack floor. But a stream that is made anew, or loses its
// tail, uses its sequences again, and then the floor says nothing of older messages.
func (p *placer) horizon(ctx context.Context, before broker.Progress, u unplacedMessages) (horizon, error) {
	feed := p.s.Feed
	now, err := feed.Progress(ctx)
	if err != nil || !now.Follows(before) {
		return horizon{}, err
	}
	floor := horizon{Sequence: before.Acked, StoredAt: u.Newest}
	if u.TopSequence <= now.Delivered && !u.OutOfStep {
		return floor, nil
	}
	lost := u.OutOfStep && u.Reused
	if !lost { // It may also be that the durable was rewound, or that the broker's clock was set back.
		lost, err = feed.Lost(ctx, u.Oddest.Sequence, u.Oddest.StoredAt)
	}
	if err != nil {
		return horizon{}, err
	}
	oldestUnacked, err := feed.OldestUnacked(ctx)
	drained := oldestUnacked.IsZero()
	switch {
	case err != nil:
		return horizon{}, err
	case lost && (drained || oldestUnacked.After(u.Oddest.StoredAt)):
		return horizon{Sequence: u.TopSequence, StoredAt: u.Oddest.StoredAt}, nil
	case lost:
		return horizon{}, nil // Messages from before the loss are still to come.
	case drained:
		return horizon{Sequence: u.TopSequence}, nil
	}
	return floor, nil
}

// checkStuck fails once the floor has stood for longer than a dead copy explains.
func (p *placer) checkStuck(floor uint64, placed int) error {
	if placed > 0 || floor != p.stuckAt || p.stuckSince.IsZero() {
		p.stuckSince, p.stuckAt = time.Now(), floor
	}
	patience := 3 * max(p.s.Feed.AckWait(), 5*time.Second)
	if time.Since(p.stuckSince) < patience || p.s.intake.full() {
		return nil
	}
	return fmt.Errorf("no task can be placed, because the message after sequence %d has not been acked for over %s; "+
		"is a copy without Config.OrderingKey still running it?", floor, patience)
}

// recount corrects the intake's estimate of the runnable tasks, unless the step has failed.
func (p *placer) recount(ctx context.Context, placed int, failed error) error {
	in := &p.s.intake
	wanted := time.Now().After(p.recountAt) || in.full() && placed > 0
	if failed != nil || !wanted {
		return failed
	}
	ctx, cancel := p.s.Engine.Detached(ctx)
	defer cancel()
	start := time.Now()
	runnable := 0
	if since := p.s.dispatcher.oldestDue(); !since.IsZero() {
		var err error
		if runnable, err = p.s.store.Runnable(ctx, since); err != nil {
			return err
		}
	}
	in.runnable.Store(int64(runnable))
	signal(in.roomy)
	p.recountAt = time.Now().Add(min(max(20*time.Since(start), recountEvery), recountAtLatest))
	return nil
}
