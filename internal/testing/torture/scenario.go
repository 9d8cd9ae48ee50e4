package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/tasks"
)

// maxOpenPlays bounds the plays of one scenario that are under way at once.
const maxOpenPlays = 200

// scenario is a feature that needs more than a producer: somebody who waits for an
// answer, sends a signal, or acts as an operator. It is played many times in a run.
type scenario struct {
	name string
	// perShare is the number of plays for each fault's share of the tasks, and perTopUp
	// for each top-up.
	perShare, perTopUp float64
	tables             string
	newPlayer          func(*rig) player
}

// player plays one scenario, and keeps the answers that it gets.
type player interface {
	// play returns an error only if the n-th play could not be carried out.
	play(ctx context.Context, n int) error
	// judge is called once all work has finished.
	judge(ctx context.Context, plays int, log providerLog, v *verdict) error
}

var scenarios = []*scenario{claims, reminders, tickets, quotes, coupons, erasures, payouts, bursts, signups, bookings, tips, alarms, stories}

func scenariosNamed(list string) ([]*scenario, error) {
	named := []*scenario{}
	if list == "none" {
		return named, nil
	}
	for name := range strings.SplitSeq(list, ",") {
		i := slices.IndexFunc(scenarios, func(s *scenario) bool { return s.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no scenario is called %q", name)
		}
		named = append(named, scenarios[i])
	}
	return named, nil
}

// performance is a scenario in one run.
type performance struct {
	*scenario
	player
	plays int
}

func (s settings) played() []*scenario {
	if s.scenarios == nil {
		return scenarios
	}
	return s.scenarios
}

func (r *rig) performances() (all []*performance) {
	for _, s := range r.played() {
		all = append(all, &performance{scenario: s, player: s.newPlayer(r)})
	}
	return all
}

// fullyPlayed is the number of faults beyond which a run has no more plays, and spreads
// them more thinly. A play costs as much as hundreds of tasks in a batch.
const fullyPlayed = 160

// perform keeps pace with the feed until struck is closed, and returns when every play has ended.
func (p *performance) perform(ctx context.Context, f *feed, struck <-chan struct{}) error {
	playing, ctx := errgroup.WithContext(ctx)
	playing.SetLimit(maxOpenPlays)
	for last := false; !last; {
		select {
		case <-struck:
			last = true
		case <-ctx.Done():
			return errors.Join(playing.Wait(), ctx.Err())
		case <-time.After(50 * time.Millisecond):
		}
		planned, extra := f.progress()
		thinning := min(1, fullyPlayed*float64(f.work.share)/float64(f.work.planned))
		due := thinning * (p.perShare*float64(planned)/float64(f.work.share) + p.perTopUp*float64(extra)/topUp)
		for ; float64(p.plays) < due; p.plays++ {
			n := p.plays
			playing.Go(func() error {
				ctx, cancel := context.WithTimeout(ctx, 2*patience)
				defer cancel()
				if err := p.play(ctx, n); err != nil {
					return fmt.Errorf("play %d of %s: %w", n, p.name, err)
				}
				return nil
			})
		}
	}
	return playing.Wait()
}

// insist tries until that succeeds, since any server or worker may be down just now.
func insist(ctx context.Context, try func(context.Context) error) error {
	for pause := pace.NewBackoff(100*time.Millisecond, time.Second); ; {
		bounded, cancel := context.WithTimeout(ctx, 20*time.Second)
		err := try(bounded)
		cancel()
		if err == nil || !pause.Wait(ctx) {
			return err
		}
	}
}

// letter is a scenario's task, whose payload is its number.
type letter struct {
	subject, scope, key string
	n                   int
}

// send returns once the stream has all the letters. They are stored in their order,
// unless some have to be sent again.
func (r *rig) send(ctx context.Context, letters ...letter) error {
	var window []*nats.Msg
	for _, l := range letters {
		data, err := json.Marshal(task{N: l.n})
		if err != nil {
			return err
		}
		m := &nats.Msg{Subject: l.subject, Header: nats.Header{}, Data: data}
		semel.Identity{Scope: l.scope, Key: l.key}.SetHeader(m.Header)
		window = append(window, m)
	}
	if !publishAll(ctx, r.js, window) {
		return ctx.Err()
	}
	return nil
}

// notebook keeps what each play of a scenario was told.
type notebook[T any] struct {
	mu    sync.Mutex
	pages map[int]T
}

func (b *notebook[T]) write(n int, told T) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.pages == nil {
		b.pages = map[int]T{}
	}
	b.pages[n] = told
}

// ask submits a task until its worker has answered. The error is that answer, unless ctx has ended.
func ask[Out any](ctx context.Context, r *rig, subject, key string, t task, options ...outbox.Option) (result Out, answer error) {
	_ = insist(ctx, func(ctx context.Context) error { // The last error is in answer too.
		result, answer = consumer.SubmitAndWait[Out](ctx, r.js, subject, key, t, options...)
		answers := []error{semel.ErrConflict, semel.ErrParked, semel.ErrGivenUp, semel.ErrErased}
		if slices.ContainsFunc(answers, func(final error) bool { return errors.Is(answer, final) }) {
			return nil
		}
		return answer
	})
	return result, answer
}

func (r *rig) stateOf(ctx context.Context, schema, key string) (tasks.State, error) {
	client, err := tasks.New(tasks.Config{Pool: r.pool, Schema: schema})
	if err != nil {
		return tasks.State{}, err
	}
	return client.State(ctx, key)
}

// operate insists on an operator's action. It leaves the faults' pool to them.
func (r *rig) operate(ctx context.Context, act func(context.Context, *admin.Admin) error) error {
	operator, err := admin.New(admin.Config{Pool: r.pool})
	if err != nil {
		return err
	}
	return insist(ctx, func(ctx context.Context) error { return act(ctx, operator) })
}

// insert is the last step of a scenario's long handler.
func insert(ctx context.Context, t *consumer.LongTask[task], statement string, args ...any) error {
	tx, err := t.Tx(ctx)
	if err == nil {
		_, err = tx.Exec(ctx, statement, args...)
	}
	return err
}
