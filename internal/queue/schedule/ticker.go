package schedule

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

const (
	// roundSize is the most schedules in one transaction. Those that may overlap and are behind
	// share roundTicks, or roundBytes, among them.
	roundSize  = 200
	roundTicks = 1000
	roundBytes = 16 << 20

	// poll is how soon a schedule that another process has set or left is seen, and idlePoll
	// the same while there is none.
	poll     = time.Second
	idlePoll = 2 * time.Second
	// longestLook is the most time between two looks at a tick that waits. A full round adds longestCrowdedLook.
	longestLook        = 5 * time.Second
	longestCrowdedLook = 25 * time.Second
	// reportEvery is for a change to the stream's subjects.
	reportEvery = time.Minute
)

// Ticker sends the ticks that are due, of all schedules. Every worker has one.
type Ticker struct {
	DB *pg.DB
	// Consumer and Reach are the worker's own.
	Consumer string
	Reach    func(context.Context) (broker.Reach, error)
	Lease    time.Duration
	// Sent is called when ticks have been added to the outbox.
	Sent func()
	// Paused is true while a server is known to be away.
	Paused func() bool
	Logger *slog.Logger

	reported time.Time
}

// Run works until ctx ends.
func (t *Ticker) Run(ctx context.Context) {
	health := pace.Health{Name: "sending the ticks of schedules", Logger: t.Logger}
	pace.Repeat(ctx, 0, func() time.Duration {
		if t.Paused() {
			return poll / 4
		}
		rest, err := t.step(ctx)
		if ctx.Err() != nil || health.Set(err) != nil {
			return poll
		}
		return rest
	})
}

func (t *Ticker) step(run context.Context) (rest time.Duration, err error) {
	// Cancelling a statement would destroy its connection, so only time ends one.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(run), max(t.Lease, 10*time.Second))
	defer cancel()
	o, err := readOutlook(ctx, t.DB, t.Consumer)
	if err != nil {
		return 0, err
	}
	if t.owesReport(o) {
		if err := t.report(run, ctx, o.at); err != nil {
			return 0, err
		}
	}
	switch {
	case !o.any:
		return idlePoll, nil
	case o.nextLook > 0:
		return min(o.nextLook, poll), nil
	}
	looked, err := t.round(ctx)
	if looked == 0 { // They are locked, by a worker or by a transaction that sets them.
		return poll / 10, err
	}
	return 0, err
}

func (t *Ticker) owesReport(o outlook) bool {
	age := time.Since(t.reported)
	return t.reported.IsZero() || o.any && age > reportEvery || o.awaitsAcks && age > poll
}

// report tells the other tickers what this consumer takes, and how far it has got. before is
// a time of Postgres that has passed.
func (t *Ticker) report(run, ctx context.Context, before time.Time) error {
	asking, cancel := context.WithTimeout(run, broker.APIWait)
	defer cancel()
	reach, err := t.Reach(asking)
	if err != nil {
		return fmt.Errorf("ask the broker how far the consumer has got: %w", err)
	}
	if err := writeReach(ctx, t.DB, t.Consumer, reach, before.Add(-reach.Lag)); err != nil {
		return err
	}
	t.reported = time.Now()
	return nil
}

// round looks at some schedules that are due, and returns how many.
func (t *Ticker) round(ctx context.Context) (int, error) {
	tx, looks, now, err := lockDue(ctx, t.DB, t.Lease)
	if err != nil {
		return 0, err
	}
	defer tx.End(ctx)
	if len(looks) == 0 {
		return 0, nil
	}
	var ticks []*message.Outgoing
	for _, l := range looks {
		most := max(1, min(roundTicks, roundBytes/max(len(l.Payload), 1))/len(looks))
		ticks = append(ticks, l.advance(now, most, len(looks))...)
	}
	b := t.DB.NewBatch()
	message.Enqueue(b, ticks)
	saveLooks.Queue(b, looks)
	if err := tx.Commit(ctx, b); err != nil {
		return 0, err
	}
	if len(ticks) > 0 {
		t.Sent()
	}
	return len(looks), nil
}

// look is a schedule that a round has locked.
type look struct {
	Schedule
	previous previous
	looks    int

	// The rest is what the round makes of it.
	sent bool
	// again is how soon to look at a tick that is due and was not sent.
	again time.Duration
	// unread is set if that tick waits for the last to be read from its stream.
	unread bool
	error  string
}

// advance returns up to most ticks, and moves the schedule past them. crowd is the size of the round.
func (l *look) advance(now time.Time, most, crowd int) []*message.Outgoing {
	if l.Next.After(now) {
		return nil
	}
	if !l.Overlap && l.previous.unfinished() {
		l.unread = l.previous.inStream()
		l.lookAgain(crowd)
		return nil
	}
	if !l.Overlap {
		most = 1
	}
	ticks, err := l.take(now, most)
	if l.sent = len(ticks) > 0; l.sent {
		l.looks = 0
	}
	if err != nil { // As when this worker does not know the zone. Another may.
		l.error, l.again = text.Clip(err.Error(), schema.MaxError), longestLook
	}
	return ticks
}

// lookAgain waits half as long again each time, so that the end of a short task is seen soon,
// and a tick that waits for days costs little. A crowd waits longer, or looking at it would take
// the time that its tasks need.
func (l *look) lookAgain(crowd int) {
	const first, mostLooks = 2 * time.Millisecond, 30
	longest := longestLook + time.Duration(crowd-1)*longestCrowdedLook/roundSize
	l.again = min(time.Duration(float64(first)*float64(crowd)*math.Pow(1.5, float64(l.looks))), longest)
	l.looks = min(l.looks+1, mostLooks)
}

func (s *Schedule) take(now time.Time, most int) (ticks []*message.Outgoing, err error) {
	t, err := s.timing()
	if err != nil {
		return nil, err
	}
	for len(ticks) < most && !s.Next.After(now) {
		tick := s.Next
		if s.LatestOnly {
			tick = latest(t, tick, now)
		}
		next := t.after(tick)
		if next.IsZero() {
			return ticks, badCron(s.Cron, errNeverFires)
		}
		m, err := s.compose(tick)
		if err != nil {
			return ticks, err
		}
		ticks, s.Last = append(ticks, m), tick
		s.moveTo(next)
	}
	return ticks, nil
}
