package relay

import (
	"cmp"
	"context"
	"slices"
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
// transaction commits it as "sending", which saves a read and a commit; from
// there on the protocol is the same.
type fastPath struct {
	publish, settle pace.Alarm

	mu          sync.Mutex
	open        bool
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

// Reserve implements engine.Relay.
func (r *Relay) Reserve(rows []*message.Outgoing) (done func(committed bool)) {
	f := &r.fastPath
	token, until := pg.NewToken(), r.usableUntil()
	var reserved []chain
	var unfenced []*message.Outgoing // A fence asks for each message's own row.
	look := time.Duration(-1)        // when the relay should look for the others

	f.mu.Lock()
	f.committing++
	for _, row := range rows {
		row.Token, row.SearchFrom, row.Bundle = pg.ID{}, message.StreamPosition{}, nil // of a commit that failed
		to, known := r.streams.cached(row.Message.Subject, positionUsable)
		atOnce := row.Delay == 0 && row.OrderingKey == ""
		if known && atOnce && f.admit(row) {
			row.Token, row.SearchFrom = token, to.StreamPosition
			reserved = append(reserved, chain{{row: row, to: to, until: until}})
			if !to.fenced() && len(reserved) <= batchSize {
				unfenced = append(unfenced, row)
			}
		} else if look < 0 || row.Delay < look {
			look = row.Delay
		}
	}
	f.mu.Unlock()
	message.BundleUp(unfenced)

	return func(committed bool) {
		if look >= 0 {
			r.alarm.Ring(look)
		}
		if !committed { // If they were after all, their claim lapses.
			f.release(reserved)
			reserved = nil
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		f.committed = append(f.committed, reserved...)
		f.committing--
		f.publish.Ring(f.gatherFor())
	}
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

func (f *fastPath) release(chains []chain) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, c := range chains {
		f.rows, f.bytes = f.rows-1, f.bytes-sizeOf(c[0].row)
	}
}

// take removes up to one batch from a queue. It keeps a commit's messages together
// if it can, since a bundle that is settled in parts must be taken apart.
func (f *fastPath) take(queue *[]chain) []chain {
	f.mu.Lock()
	defer f.mu.Unlock()
	n := min(len(*queue), batchSize)
	if n < len(*queue) {
		split := (*queue)[n][0].row.Token
		n = cmp.Or(slices.IndexFunc(*queue, func(c chain) bool { return c[0].row.Token == split }), n)
	}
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
	settleAll := func() {
		for chains := f.take(&f.published); len(chains) > 0; chains = f.take(&f.published) {
			r.settle(work, chains)
			f.release(chains)
			r.refresh(work, chains)
		}
	}
	var pending sync.WaitGroup
	pending.Go(func() {
		f.settle.Repeat(ctx, time.Hour, func() time.Duration {
			settleAll()
			return time.Hour
		})
	})
	f.setOpen(true)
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
	settleAll()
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
