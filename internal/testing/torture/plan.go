package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/probe"
)

// overlap is how many faults may be under way at once.
const overlap = 5

// kind is a kind of fault.
type kind struct {
	name string
	// perMille is its part of a plan. Those that stop a server cost seconds each.
	perMille int
	// strike returns when the fault has fired and is healed, with the number
	// of times that the evidence was seen.
	strike   func(*rig, context.Context, *fault) (int, error)
	evidence string
}

var kinds = []*kind{
	{"SIGKILL of a worker", 280, (*rig).kill, "processes killed at a chosen step"},
	{"SIGSTOP past the lease", 120, (*rig).freeze, "processes frozen at a chosen step"},
	{"Reply to COMMIT lost", 190, (*rig).loseCommitReply, "replies dropped after the server committed"},
	{"COMMIT arrives late", 100, (*rig).delayCommit, "commits held back past the client's hang-up"},
	{"Acks lost", 150, (*rig).loseAcks, "acks dropped"},
	{"Publish acks lost", 125, (*rig).losePubAcks, "publish acks dropped"},
	{"Postgres crash", 15, (*rig).crashPostgres, "restarts that went through crash recovery"},
	{"Standby promoted", 5, (*rig).promote, "new timelines, each while commits waited for the standby"},
	{"NATS leader lost", 15, (*rig).loseLeader, "leaders shut down, and others elected"},
}

var steps = []probe.Step{
	probe.AfterClaim, probe.BeforeMemo, probe.AfterMemo, probe.BeforeIntent, probe.BeforeCall, probe.AfterCall,
	probe.AfterOutcome, probe.BeforeCommit, probe.AfterCommit, probe.BeforeAck, probe.BeforePublish, probe.AfterPublish,
	probe.BeforeSend, probe.AfterSend, probe.BeforeWait, probe.AfterWait, probe.BeforePark, probe.AfterPark,
}

// fault is one entry of the plan.
type fault struct {
	*kind
	// choice picks the step, the worker, the stream or the transaction.
	choice int
	// tasks is its share, which is sent once the fault is armed.
	tasks int
	seen  int
}

// pick goes round the options, since choice counts up within a kind.
func pick[T any](f *fault, options ...T) T { return options[f.choice%len(options)] }

// plan has at least one fault of each kind.
func plan(seed uint64, count int) []*fault {
	dice := rand.New(rand.NewPCG(seed, 1))
	var faults []*fault
	spare := count - len(kinds)
	for _, k := range slices.Backward(kinds) {
		n := 1 + spare*k.perMille/1000
		if k == kinds[0] {
			n = count - len(faults)
		}
		first := dice.IntN(1 << 20)
		for i := range n {
			faults = append(faults, &fault{kind: k, choice: first + i})
		}
	}
	dice.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	return faults
}

// strikeAll runs the plan. Faults bring the tasks with them, and start only as
// the workers catch up, so both last equally long on any machine.
func (r *rig) strikeAll(ctx context.Context, faults []*fault) error {
	striking, ctx := errgroup.WithContext(ctx)
	striking.SetLimit(overlap)
	share, left := r.feed.work.share, r.tasks
	for i, f := range faults {
		f.tasks = min(share, left)
		left -= f.tasks
		if err := await(ctx, "the workers to catch up", func(ctx context.Context) (bool, error) {
			waiting, _, err := r.backlog(ctx, "orders")
			return err == nil && waiting+r.feed.unsent() <= 2*share, err
		}); err != nil {
			striking.Go(func() error { return err })
			break
		}
		striking.Go(func() (err error) {
			start := time.Now()
			if f.seen, err = f.strike(r, ctx, f); err != nil {
				return fmt.Errorf("fault %d, %s: %w", i+1, f.name, err)
			}
			_, _ = fmt.Fprintf(r.progress, "%6.1fs %8d tasks sent; fault %d took %.1fs: %s\n",
				time.Since(r.began).Seconds(), r.feed.sent.Load(), i+1, time.Since(start).Seconds(), f.name)
			return nil
		})
	}
	return striking.Wait()
}

// underLoad sends the fault's tasks, and a few more now and then, until fired.
func (r *rig) underLoad(ctx context.Context, f *fault, what string, fired func(context.Context) (bool, error)) error {
	r.feed.released.Add(int64(f.tasks))
	f.tasks = 0
	last, every := time.Now(), 250*time.Millisecond
	return await(ctx, what, func(ctx context.Context) (bool, error) {
		if time.Since(last) > every && r.feed.unsent() == 0 {
			// Ever more rarely, or a machine that is slow would be buried.
			last, every = time.Now(), every*3/2
			r.feed.released.Add(topUp)
		}
		return fired(ctx)
	})
}
