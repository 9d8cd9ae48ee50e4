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
func (t *turn) askWithPermit(ctx context.Context) (TurnVerdict, time.Duration, error) {
	patience, cancel := context.WithTimeout(ctx, limitPatience)
	defer cancel()
	line, leave := t.run.permitLines.join(t.request.LimitID)
	defer leave()
	select {
	case line.head <- struct{}{}:
		defer func() { <-line.head }()
	case <-patience.Done(): // It still asks once, which also reports its wait.
	}
	for {
		token := pg.NewToken()
		verdict, wait, err := t.ask(ctx, t.request.AtOnce, token)
		if err == nil && verdict == TurnTaken {
			t.permit = t.run.keepPermit(ctx, t.request.LimitID, token)
		}
		if err != nil || verdict != TurnFull || patience.Err() != nil {
			return verdict, wait, err
		}
		select {
		case <-line.freed:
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

// permitLines lets one waiter of a process ask a full limit, while the others
// stand behind it.
type permitLines struct {
	mu    sync.Mutex
	lines map[LimitID]*permitLine
}

type permitLine struct {
	// head is held by the waiter that asks. freed tells it that a call here has ended.
	head, freed chan struct{}
	waiters     int
}

func (p *permitLines) join(id LimitID) (line *permitLine, leave func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lines == nil {
		p.lines = map[LimitID]*permitLine{}
	}
	line = p.lines[id]
	if line == nil {
		line = &permitLine{head: make(chan struct{}, 1), freed: make(chan struct{}, 1)}
		p.lines[id] = line
	}
	line.waiters++
	return line, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		line.waiters--
		if line.waiters == 0 {
			delete(p.lines, id)
		}
	}
}

func (p *permitLines) announce(id LimitID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if line := p.lines[id]; line != nil {
		select {
		case line.freed <- struct{}{}:
		default:
		}
	}
}
