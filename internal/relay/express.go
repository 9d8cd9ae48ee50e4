package relay

import (
	"context"
	"sync"
	"time"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/store"
)

// The bounds on messages that are reserved and not yet marked sent. Beyond them
// messages wait in Postgres, not in memory.
const (
	expressRows  = 8 * batchSize
	expressBytes = 32 << 20
	// linger is how long published messages are gathered into one "sent" commit.
	linger = 100 * time.Millisecond
	// Once transactions have been committing in crowds for crowdedFor, a publish
	// waits up to gather for more messages: a write and a wake-up for each would
	// cost more than all else. A crowd that one slow fsync makes delays nothing.
	crowd      = 3
	crowdedFor = 100 * time.Millisecond
	gather     = 16 * time.Millisecond
)

// express is the way of a message from a worker in this process. The task's own
// transaction commits it as "sending", which saves a read and a commit; from
// there on the protocol is the same.
type express struct {
	publish, settle pace.Alarm

	mu          sync.Mutex
	open        bool
	rows, bytes int
	committing  int // transactions that have reserved and not yet reported
	committed   [][]*outgoing
	published   [][]*outgoing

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
func (r *Relay) Reserve(rows []*store.Outgoing) (done func(committed bool)) {
	x := &r.express
	token, until := store.NewToken(), r.usableUntil()
	var reserved [][]*outgoing
	look := time.Duration(-1) // when the relay should look for the others

	x.mu.Lock()
	x.committing++
	for _, row := range rows {
		floor, ok := r.streams.cached(row.Message.Subject, floorUsable)
		if ok && x.open && row.Delay == 0 && row.OrderingKey == "" && x.rows < expressRows && x.bytes < expressBytes {
			row.Token, row.Floor = token, floor
			reserved = append(reserved, []*outgoing{{row: row, stream: floor.Stream, until: until}})
			x.rows, x.bytes = x.rows+1, x.bytes+len(row.Message.Payload)
		} else if look < 0 || row.Delay < look {
			look = row.Delay
		}
	}
	x.mu.Unlock()

	return func(committed bool) {
		if look >= 0 {
			r.alarm.Ring(look)
		}
		if !committed { // If they were after all, their claim lapses.
			x.release(reserved)
			reserved = nil
		}
		x.mu.Lock()
		defer x.mu.Unlock()
		x.committed = append(x.committed, reserved...)
		x.committing--
		x.publish.Ring(x.gatherFor())
	}
}

// gatherFor goes by recent crowds too, since commits end in waves.
func (x *express) gatherFor() time.Duration {
	now := time.Now()
	if now.Sub(x.lastCrowd) >= gather {
		x.firstCrowd = now
	}
	if x.committing >= crowd {
		x.lastCrowd = now
	}
	if now.Sub(x.firstCrowd) < crowdedFor {
		return 0
	}
	return gather
}

func (x *express) release(chains [][]*outgoing) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, chain := range chains {
		x.rows, x.bytes = x.rows-1, x.bytes-len(chain[0].row.Message.Payload)
	}
}

// take removes up to one batch from a queue.
func (x *express) take(queue *[][]*outgoing) [][]*outgoing {
	x.mu.Lock()
	defer x.mu.Unlock()
	n := min(len(*queue), batchSize)
	taken := (*queue)[:n:n]
	if *queue = (*queue)[n:]; len(*queue) == 0 {
		*queue = nil
	}
	return taken
}

func (x *express) setOpen(open bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.open = open
}

func (r *Relay) runExpress(ctx context.Context) {
	x, detached := &r.express, context.WithoutCancel(ctx)
	settleAll := func() {
		for chains := x.take(&x.published); len(chains) > 0; chains = x.take(&x.published) {
			r.settle(detached, chains)
			x.release(chains)
			r.refresh(detached, chains)
		}
	}
	var pending sync.WaitGroup
	pending.Go(func() {
		for x.settle.Wait(ctx, time.Hour) {
			settleAll()
		}
	})
	x.setOpen(true)
	for live := true; live; {
		if live = x.publish.Wait(ctx, time.Hour); !live {
			x.setOpen(false)
		}
		for chains := x.take(&x.committed); len(chains) > 0; chains = x.take(&x.committed) {
			r.slots <- struct{}{}
			pending.Add(1)
			r.start(func() {
				defer pending.Done()
				r.publishExpress(detached, chains)
			})
		}
	}
	pending.Wait()
	settleAll()
}

func (r *Relay) publishExpress(ctx context.Context, chains [][]*outgoing) {
	if js, err := r.conn.connected(); err == nil {
		r.publish(ctx, &batch{js: js, chains: chains})
	}
	x := &r.express
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.published = append(x.published, chains...); len(x.published) >= batchSize {
		x.settle.Ring(0)
	} else {
		x.settle.Ring(min(linger, r.Lease/8))
	}
}

// refresh keeps recent the floors of the streams that are in use.
func (r *Relay) refresh(ctx context.Context, chains [][]*outgoing) {
	js, err := r.conn.connected()
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	seen := map[string]bool{}
	for _, chain := range chains {
		if m := chain[0]; !seen[m.stream] {
			seen[m.stream] = true
			_, _ = r.streams.find(ctx, js, m.row.Message.Subject) // A stream that fails is forgotten.
		}
	}
}
