package journal

import (
	"context"
	"sync"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
)

// permitPoll is how often a full limit is asked whether another copy's call has ended.
const permitPoll = 25 * time.Millisecond

// permit is a running call's place under a limit's AtOnce.
type permit struct {
	token        pg.ID
	stopRenewing func()
}

// askWithPermit asks until the limit is no longer full, or patience has run out.
func (t *turn) askWithPermit(ctx context.Context) (TurnAnswer, error) {
	patience, cancel := context.WithTimeout(ctx, min(t.request.Patience, limitPatience))
	defer cancel()
	queue, leave := t.run.permitQueues.join(t.request.LimitID)
	defer leave()
	select {
	case queue.head <- struct{}{}:
		defer func() { <-queue.head }()
	case <-patience.Done(): // It still asks once, which also reports its wait.
	}
	for {
		request := t.request
		request.Permit = pg.NewToken()
		answer, err := t.ask(ctx, request)
		if err == nil && answer.Verdict == TurnTaken {
			t.permit = t.run.keepPermit(ctx, request.LimitID, request.Permit)
		}
		if err != nil || answer.Verdict != TurnFull || patience.Err() != nil {
			return answer, err
		}
		select {
		case <-queue.freed:
		case <-time.After(permitPoll):
		case <-patience.Done():
		}
	}
}

// keepPermit renews a permit as a lease is renewed: outside the handlers' queue for
// connections, so that only a dead or cut-off copy loses it, or a call that was left behind.
func (r *Run) keepPermit(ctx context.Context, id LimitID, token pg.ID) *permit {
	ctx = context.WithoutCancel(ctx)
	running, stop := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		pace.Every(running, r.LeaseLength/4, func() {
			if !r.leftBehind.Load() {
				r.renewPermit(ctx, id, token)
			}
		})
	})
	return &permit{token: token, stopRenewing: func() { stop(); renewing.Wait() }}
}

// renewPermit gives up on a silent connection in time for another try.
func (l *Ledger) renewPermit(ctx context.Context, id LimitID, token pg.ID) {
	ctx, cancel := context.WithTimeout(ctx, max(l.LeaseLength/2, time.Second))
	defer cancel()
	if err := renewPermit(ctx, l.DB, id, token, l.LeaseLength); err != nil {
		l.Logger.Warn("semel: a limit's permit was not renewed", "limit", id.Name, "error", err)
	}
}

// permitQueues lets one waiter of a process ask a full limit, while the others
// stand behind it.
type permitQueues struct {
	mu     sync.Mutex
	queues map[LimitID]*permitQueue
}

type permitQueue struct {
	// head is held by the waiter that asks. freed tells it that a call here has ended.
	head, freed chan struct{}
	waiters     int
}

func (p *permitQueues) join(id LimitID) (queue *permitQueue, leave func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.queues == nil {
		p.queues = map[LimitID]*permitQueue{}
	}
	queue = p.queues[id]
	if queue == nil {
		queue = &permitQueue{head: make(chan struct{}, 1), freed: make(chan struct{}, 1)}
		p.queues[id] = queue
	}
	queue.waiters++
	return queue, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		queue.waiters--
		if queue.waiters == 0 {
			delete(p.queues, id)
		}
	}
}

func (p *permitQueues) announce(id LimitID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if queue := p.queues[id]; queue != nil {
		select {
		case queue.freed <- struct{}{}:
		default:
		}
	}
}
