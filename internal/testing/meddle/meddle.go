// Package meddle signals and cancels a task at chosen moments of its life, and
// says what outcome the receipts have promised. The task must wait for the signal
// "approval", with a timeout.
package meddle

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/tasks"
)

// Table creates the table of receipts. Each commits with its signal or cancel, so
// that none is lost with the answer to a commit.
const Table = `CREATE TABLE told (key text, verb text, receipt text, PRIMARY KEY (key, verb))`

// SignalName is the signal that is sent.
const SignalName = "approval"

// Verdict is the signal's payload.
type Verdict struct {
	Approved bool `json:"approved"`
}

// Moment is a point in a task's life. One that the task skips comes with its end.
type Moment string

// The moments.
const (
	Never      Moment = "never"
	BeforeTask Moment = "before the task"
	AtStart    Moment = "as the task starts"
	InWait     Moment = "during the wait"
	AtDeadline Moment = "at the deadline"
	AfterEnd   Moment = "after the end"
)

// Plan is what is done to one task.
type Plan struct {
	Signal, Cancel Moment
	Verdict        Verdict
}

// NthPlan goes through every pair of moments in a round of [Pairs] plans.
func NthPlan(n int) Plan {
	return Plan{
		Signal:  signalMoments[n%len(signalMoments)],
		Cancel:  cancelMoments[n/len(signalMoments)%len(cancelMoments)],
		Verdict: Verdict{Approved: n%5 != 0},
	}
}

var (
	signalMoments = [...]Moment{Never, BeforeTask, AtStart, InWait, AtDeadline, AfterEnd}
	// Never is there twice, or few tasks would live to take their signal.
	cancelMoments = [...]Moment{Never, InWait, BeforeTask, AtDeadline, Never, AtStart, AfterEnd}
)

// Pairs is the length of a round of plans.
const Pairs = len(signalMoments) * len(cancelMoments)

const (
	// The polls slow down, so that those of many tasks do not add to the backlog that they wait for.
	poll, slowPoll, quickPolls = 200 * time.Millisecond, time.Second, 8
	// spread is how far from its moment an act may fall.
	spread = 100 * time.Millisecond
)

// Play has submit send the task, and carries out the plan around it. Postgres may
// be away at any time, so every step is repeated until ctx ends.
func (p Plan) Play(ctx context.Context, pool *pgxpool.Pool, key string, submit func(context.Context) error) error {
	client, err := tasks.New(tasks.Config{Pool: pool})
	if err != nil {
		return err
	}
	t := target{pool, client, key}
	acts := []act{
		{"signal", p.Signal, func(ctx context.Context, tx pgx.Tx) (tasks.Receipt, error) {
			return client.Signal(ctx, tx, key, SignalName, p.Verdict)
		}},
		{"cancel", p.Cancel, func(ctx context.Context, tx pgx.Tx) (tasks.Receipt, error) {
			return client.Cancel(ctx, tx, key, "by the plan")
		}},
	}
	var later errgroup.Group
	for _, a := range acts {
		if a.moment == BeforeTask {
			err = errors.Join(err, t.perform(ctx, a))
		}
	}
	if err := errors.Join(err, t.insist(ctx, "submit", submit)); err != nil {
		return err
	}
	for _, a := range acts {
		if a.moment != BeforeTask && a.moment != Never {
			later.Go(func() error { return t.perform(ctx, a) })
		}
	}
	return later.Wait()
}

type act struct {
	verb   string
	moment Moment
	send   func(context.Context, pgx.Tx) (tasks.Receipt, error)
}

type target struct {
	pool   *pgxpool.Pool
	client *tasks.Client
	key    string
}

func (t target) perform(ctx context.Context, a act) error {
	if err := t.insist(ctx, "wait for the moment "+string(a.moment), func(ctx context.Context) error { return t.reach(ctx, a.moment) }); err != nil {
		return err
	}
	pace.Sleep(ctx, rand.N(spread))
	return t.insist(ctx, a.verb, func(ctx context.Context) error {
		return pgx.BeginFunc(ctx, t.pool, func(tx pgx.Tx) error {
			// A repeat writes too, so that its commit waits for a standby that lacks the first.
			var repeat bool
			err := tx.QueryRow(ctx, `INSERT INTO told VALUES ($1, $2) ON CONFLICT (key, verb) DO UPDATE SET verb = excluded.verb
				RETURNING receipt IS NOT NULL`, t.key, a.verb).Scan(&repeat)
			if err != nil || repeat {
				return err
			}
			receipt, err := a.send(ctx, tx)
			if err != nil {
				return err
			}
			_, err = tx.Exec(ctx, `UPDATE told SET receipt = $3 WHERE key = $1 AND verb = $2`, t.key, a.verb, receipt.Status)
			return err
		})
	})
}

// reach returns at the moment, and fails while it is not in sight.
func (t target) reach(ctx context.Context, m Moment) error {
	if m == BeforeTask || m == AtStart {
		return nil
	}
	if _, err := t.sight(ctx, m); err != nil {
		return err
	}
	// A reader can see a commit that no standby has, and that a failover takes back.
	// What is still there after a later commit has been confirmed will last.
	if _, err := t.pool.Exec(ctx, `SELECT pg_logical_emit_message(true, 'meddle', '')`); err != nil {
		return err
	}
	at, err := t.sight(ctx, m)
	pace.Sleep(ctx, time.Until(at))
	return err
}

// sight returns the time of a moment that is still to come, or zero.
func (t target) sight(ctx context.Context, m Moment) (at time.Time, err error) {
	state, err := t.client.State(ctx, t.key)
	if err != nil {
		return at, err
	}
	wait := slices.IndexFunc(state.Waits, func(w tasks.Wait) bool { return slices.Contains(w.Signals, SignalName) })
	switch {
	case state.Phase == tasks.Done || state.Phase == tasks.GivenUp:
	case wait < 0 || m == AfterEnd:
		return at, fmt.Errorf("the task is %s (%s %s)", state.Phase, state.Reason, state.Error)
	case m == AtDeadline:
		at = state.Waits[wait].Until.Add(-spread / 2)
	}
	return at, nil
}

func (t target) insist(ctx context.Context, what string, try func(context.Context) error) error {
	for tries, pause := 1, poll; ; tries++ {
		bounded, cancel := context.WithTimeout(ctx, 30*time.Second)
		err := try(bounded)
		cancel()
		if err == nil {
			return nil
		}
		if tries > quickPolls {
			pause = slowPoll
		}
		if !pace.Sleep(ctx, pause) {
			return fmt.Errorf("key %s: %s: %w", t.key, what, err)
		}
	}
}
