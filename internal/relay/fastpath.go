package relay

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// The bounds on messages that are reserved and not yet marked sent. Beyond them
// messages wait in Postgres, not in memory.
const (
	fastPathRows  = 8 * batchSize
	fastPathBytes = 32 << 20
	// linger is how long published messages are gathered into one "sent" commit.
	linger = 100 * time.Millisecond
	// Once transactions have been committing in crowds for crowdedFor, a publish
	// waits up to gather for more messages: a write and a wake-up for each would
	// cost more than all else. A crowd that one slow fsync makes delays nothing.
	crowd      = 3
	crowdedFor = 100 * time.Millisecond
	gather     = 16 * time.Millisecond
)

// fastPath is the way of a message from a worker in this process. The task's own
// transaction appends it to the worker's log, and it is published from memory. If
// anything goes wrong it gets a row in the outbox, where any relay finds it.
type fastPath struct {
	publish, settle pace.Alarm

	mu          sync.Mutex
	open        bool
	log         *workerLog
	rows, bytes int
	committing  int // transactions that have reserved and not yet reported
	committed   []chain
	published   []chain

	firstCrowd, lastCrowd time.Time // of a series with no gap as long as gather
}

// MaxPayload implements engine.Relay.
func (r *Relay) MaxPayload() int { return MaxPayload(r.JetStream.Conn().MaxPayload()) }

// MaxPayload is the limit that a connection reports, or the server's default if
// it has never been connected.
func MaxPayload(reported int64) int {
	if reported <= 0 {
		return message.DefaultMaxPayload
	}
	return int(reported)
}

// Reserve implements task.Relay.
func (r *Relay) Reserve(rows []*message.Outgoing) (done func(commit error)) {
	f := &r.fastPath
	var reserved []chain
	look := time.Duration(-1) // when the relay should look for the others
	now := time.Now()

	f.mu.Lock()
	defer f.mu.Unlock()
	f.committing++
	log := f.log
	for _, row := range rows {
		row.Token, row.SearchFrom, row.Place = pg.ID{}, message.StreamPosition{}, message.LogPlace{} // of a commit that failed
		to, known := r.streams.cached(row.Message.Subject, positionUsable)
		atOnce := row.Delay == 0 && row.OrderingKey == ""
		if known && atOnce && log.takes(row, now, r.Lease) && f.admit(row) {
			log.add(row, now)
			row.SearchFrom = to.StreamPosition
			reserved = append(reserved, chain{{row: row, to: to, until: log.until, log: log}})
		} else if look < 0 || row.Delay < look {
			look = row.Delay
		}
	}

	return func(commit error) {
		if look >= 0 {
			r.alarm.Ring(look)
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		f.committing--
		if commit == nil {
			f.committed = append(f.committed, reserved...)
			f.publish.Ring(f.gatherFor())
		} else if len(reserved) > 0 {
			f.forget(reserved, commit)
		}
	}
}

// forget is for the messages of a commit that has failed. The caller holds the lock.
func (f *fastPath) forget(reserved []chain, commit error) {
	f.release(reserved)
	log := reserved[0][0].log
	if !pg.NotCommitted(commit) { // It may land at any time, so the mark can never pass.
		f.abandon(log)
		return
	}
	for _, c := range reserved {
		log.skip(c[0])
	}
	// The log may only be newer than the transaction's snapshot, so a renewal must tell.
	if pg.Code(commit) == pg.CodeLogClosed {
		log.until, log.renewed = time.Time{}, time.Time{}
	}
	f.settle.Ring(linger)
}

// admit counts a row in if there is room for it. The caller holds the lock.
func (f *fastPath) admit(row *message.Outgoing) bool {
	size := sizeOf(row)
	if !f.open || f.rows >= fastPathRows || f.bytes+size > fastPathBytes {
		return false
	}
	f.rows, f.bytes = f.rows+1, f.bytes+size
	return true
}

// sizeOf leaves out the id, which is added to the header on the way.
func sizeOf(row *message.Outgoing) int {
	size := len(row.Message.Payload)
	for name, values := range row.Message.Header {
		if name == jetstream.MsgIDHeader {
			continue
		}
		for _, value := range values {
			size += len(name) + len(value)
		}
	}
	return size
}

// gatherFor goes by recent crowds too, since commits end in waves.
func (f *fastPath) gatherFor() time.Duration {
	now := time.Now()
	if now.Sub(f.lastCrowd) >= gather {
		f.firstCrowd = now
	}
	if f.committing >= crowd {
		f.lastCrowd = now
	}
	if now.Sub(f.firstCrowd) < crowdedFor {
		return 0
	}
	return gather
}

// release counts messages out. The caller holds the lock.
func (f *fastPath) release(chains []chain) {
	for _, c := range chains {
		f.rows, f.bytes = f.rows-1, f.bytes-sizeOf(c[0].row)
	}
}

// take removes up to one batch from a queue.
func (f *fastPath) take(queue *[]chain) []chain {
	f.mu.Lock()
	defer f.mu.Unlock()
	n := min(len(*queue), batchSize)
	taken := (*queue)[:n:n]
	*queue = (*queue)[n:]
	if len(*queue) == 0 {
		*queue = nil
	}
	return taken
}

func (f *fastPath) setOpen(open bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.open = open
}

// runFastPath takes messages until ctx ends, and publishes them under work.
func (r *Relay) runFastPath(ctx, work context.Context) {
	f := &r.fastPath
	settleAll := func() error {
		for chains := f.take(&f.published); len(chains) > 0; chains = f.take(&f.published) {
			r.settleLogged(work, chains)
			r.refresh(work, chains)
		}
		return r.tendLog(work)
	}
	var pending sync.WaitGroup
	f.setOpen(true)
	pending.Go(func() {
		pause := pace.NewBackoff(100*time.Millisecond, 5*time.Second)
		f.settle.Repeat(ctx, 0, func() time.Duration {
			if r.logHealth.Set(settleAll()) != nil {
				return pause.Next()
			}
			pause.Reset()
			return r.Lease / renewals
		})
	})
	for live := true; live; {
		live = f.publish.Wait(ctx, time.Hour)
		if !live {
			f.setOpen(false)
		}
		for chains := f.take(&f.committed); len(chains) > 0; chains = f.take(&f.committed) {
			if !r.takeSlot() {
				r.queueToSettle(chains) // They go back to the table.
				continue
			}
			pending.Add(1)
			r.start(func() {
				defer pending.Done()
				r.publishHandedOver(work, chains)
			})
		}
	}
	pending.Wait()
	_ = r.logHealth.Set(settleAll())
	r.leaveLog(work)
	_ = settleAll() // What the mark could not pass.
}

func (r *Relay) publishHandedOver(ctx context.Context, chains []chain) {
	if js, err := r.conn.connected(); err == nil {
		r.publish(ctx, &batch{js: js, chains: chains})
	}
	r.queueToSettle(chains)
}

func (r *Relay) queueToSettle(chains []chain) {
	f := &r.fastPath
	f.mu.Lock()
	defer f.mu.Unlock()
	f.published = append(f.published, chains...)
	if len(f.published) >= batchSize {
		f.settle.Ring(0)
	} else {
		f.settle.Ring(min(linger, r.Lease/8))
	}
}

// refresh keeps recent the positions of the streams that take messages.
func (r *Relay) refresh(ctx context.Context, chains []chain) {
	js, err := r.conn.connected()
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	seen := map[string]bool{}
	for _, c := range chains {
		if m := c[0]; m.sent != nil && !seen[m.sent.Stream] {
			seen[m.sent.Stream] = true
			_, _ = r.streams.find(ctx, js, m.subject()) // A stream that fails is forgotten.
		}
	}
}
