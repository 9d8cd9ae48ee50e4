package relay

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// workerLog is the log that a worker's commits append their messages to. The lock of the
// fast path guards it.
//
// Its mark passes a number once that message is in its stream, has moved to the outbox, or
// is known to be rolled back. When that cannot be known, the worker abandons the log and
// opens another. The lease then lapses, and a relay sweeps the log like a dead worker's.
type workerLog struct {
	id     int64
	token  pg.ID // for the messages that move to the outbox
	sender string

	// until is how long its messages may be published, and renewed when the lease was last extended.
	until, renewed time.Time
	abandoned      bool

	mark int64
	tail []logEntry // the numbers above the mark
}

type logEntry struct {
	reserved time.Time
	// passable is set once the mark may pass it. It still has a row then only if it has a message.
	passable bool
	message  *outgoing
}

// takes reports whether a message may be added, and would have time to be published.
func (l *workerLog) takes(row *message.Outgoing, now time.Time, lease time.Duration) bool {
	return l != nil && !l.abandoned && l.until.Sub(now) > lease/4 && (l.sender == "" || l.sender == row.Consumer)
}

func (l *workerLog) add(row *message.Outgoing, now time.Time) {
	l.tail, l.sender = append(l.tail, logEntry{reserved: now}), row.Consumer
	row.Token, row.Place = l.token, message.LogPlace{Log: l.id, N: l.mark + int64(len(l.tail))}
}

func (l *workerLog) entry(m *outgoing) *logEntry { return &l.tail[m.row.Place.N-l.mark-1] }

// skip lets the mark pass a message that has no row in the log.
func (l *workerLog) skip(m *outgoing) {
	if !l.abandoned {
		l.entry(m).passable = true
	}
}

// keep takes a message for the next move of the mark, if a mark can say all that there is to say of it.
func (l *workerLog) keep(m *outgoing) bool {
	if l.abandoned || m.sent == nil || m.sent.Unverified || m.overtaken || m.sent.Stream != m.row.SearchFrom.Stream {
		return false
	}
	e := l.entry(m)
	e.passable, e.message = true, m
	return true
}

// nextMove is as far as the mark can go.
func (l *workerLog) nextMove() MarkMove {
	move := MarkMove{Log: l.id, Sender: l.sender, From: l.mark}
	for _, e := range l.tail {
		if !e.passable {
			break
		}
		var position int64
		if e.message != nil {
			position = int64(e.message.sent.Sequence)
		}
		move.Positions = append(move.Positions, position)
	}
	return move
}

// drop forgets the first n entries, and returns the messages that they had.
func (l *workerLog) drop(n int) (kept []chain) {
	for _, e := range l.tail[:n] {
		if e.message != nil {
			kept = append(kept, chain{e.message})
		}
	}
	l.mark, l.tail = l.mark+int64(n), slices.Delete(l.tail, 0, n)
	return kept
}

// abandon has the messages that waited for the mark settled one by one. The caller holds the lock.
func (f *fastPath) abandon(l *workerLog) {
	l.abandoned = true
	f.published = append(f.published, l.drop(len(l.tail))...)
	f.settle.Ring(0)
}

// settleLogged records what has become of the messages that were handed over.
func (r *Relay) settleLogged(ctx context.Context, chains []chain) {
	f := &r.fastPath
	f.mu.Lock()
	odd := slices.DeleteFunc(slices.Clone(chains), func(c chain) bool { return c[0].log.keep(c[0]) })
	f.mu.Unlock()
	if len(odd) == 0 {
		return
	}
	settled := r.settle(ctx, odd)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.release(odd)
	for _, c := range odd {
		if settled {
			c[0].log.skip(c[0])
		} else {
			f.abandon(c[0].log)
		}
	}
}

// tendLog opens a log if there is none, moves its mark and renews its lease.
func (r *Relay) tendLog(ctx context.Context) error {
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	f := &r.fastPath
	now, until := time.Now(), r.usableUntil()
	f.mu.Lock()
	l := f.log
	if l != nil && len(l.tail) > 0 && !l.tail[0].passable && now.Sub(l.tail[0].reserved) > r.Lease {
		f.abandon(l) // Renewing the lease would keep that message from every other relay.
	}
	if l == nil || l.abandoned {
		wanted := f.open
		f.mu.Unlock()
		if !wanted {
			return nil
		}
		return r.openLog(ctx)
	}
	move := l.nextMove()
	if now.Sub(l.renewed) >= r.Lease/renewals {
		move.Lease = r.Lease
	}
	f.mu.Unlock()
	if move.Lease == 0 && len(move.Positions) == 0 {
		return nil
	}

	held, err := MoveMark(ctx, r.DB, move)
	if err != nil {
		return fmt.Errorf("mark messages sent: %w", err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if !held || l.abandoned {
		f.abandon(l)
		return nil
	}
	if move.Lease > 0 {
		l.until, l.renewed = until, now
	}
	sent := l.drop(len(move.Positions))
	f.release(sent)
	r.DB.Messages.Add(len(sent))
	r.Telemetry.CountSent(ctx, len(sent), 0)
	return nil
}

// renewals is how often a log's lease is extended in its length.
const renewals = 5

func (r *Relay) openLog(ctx context.Context) error {
	l := &workerLog{id: 1 + rand.Int64N(math.MaxInt64), token: pg.NewToken(), until: r.usableUntil(), renewed: time.Now()}
	if err := OpenLog(ctx, r.DB, l.id, r.Lease); err != nil {
		return fmt.Errorf("open a log: %w", err)
	}
	r.fastPath.mu.Lock()
	defer r.fastPath.mu.Unlock()
	r.fastPath.log = l
	return nil
}

// leaveLog is for a worker that stops. A log that may have unsent messages is left to lapse.
func (r *Relay) leaveLog(ctx context.Context) {
	f := &r.fastPath
	f.mu.Lock()
	l := f.log
	empty := l != nil && !l.abandoned && len(l.tail) == 0
	if l != nil {
		f.abandon(l)
	}
	f.mu.Unlock()
	if empty && r.health.Err() == nil {
		ctx, cancel := r.bounded(ctx)
		defer cancel()
		_ = dropLog(ctx, r.DB, l.id) // It lapses otherwise.
	}
}

// sweepLogs takes over the logs that are due, as far as its time allows.
func (r *Relay) sweepLogs(ctx context.Context) (swept bool, err error) {
	ctx, cancel := r.bounded(ctx)
	defer cancel()
	for start := time.Now(); time.Since(start) < patience; swept = true {
		found, err := SweepLog(ctx, r.DB, r.Lease)
		if err != nil {
			return swept, fmt.Errorf("take over a worker's log: %w", err)
		}
		if !found {
			break
		}
	}
	return swept, nil
}
