package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/kit/probe"
)

// overlap is how many faults may be under way at once.
const overlap = 5

// strike returns when its fault has fired and is healed, with the number of times
// that the evidence was seen.
type strike func(*rig, context.Context, *fault) (int, error)

// kind is a kind of fault.
type kind struct {
	name string
	// weight is how many faults of a thousand are of this kind.
	weight   int
	cost     cost
	strike   strike
	evidence string
}

type cost bool

// A slow fault waits out a timeout of several seconds that cannot be set lower,
// or restarts all of something.
const quick, slow cost = false, true

var olderStore = &kind{"NATS put back to an older store", 5, slow, (*rig).restoreStore, "lost messages republished"}

var kinds = []*kind{
	{"SIGKILL of a worker", 200, quick, (*rig).kill, "processes killed at a chosen step"},
	{"SIGSTOP past the lease", 60, quick, (*rig).freeze, "processes frozen at a chosen step"},
	{"Reply to COMMIT lost", 220, quick, (*rig).loseCommitReply, "replies dropped after the server committed"},
	{"COMMIT arrives late", 110, quick, (*rig).delayCommit, "commits held back past the client's hang-up"},
	{"COMMIT never arrives", 5, slow, (*rig).strandCommit, "transactions left open in mid-batch"},
	{"Acks lost", 200, quick, (*rig).loseAcks, "acks dropped"},
	{"Publish acks lost", 135, quick, (*rig).losePubAcks, "publish acks dropped"},
	{"One-way cut to Postgres", 10, quick, cutOneWay(toPostgres), "connections that lost bytes"},
	{"One-way cut to NATS", 10, quick, cutOneWay(toNATS), "connections that lost bytes"},
	{"Silent connections to Postgres", 5, slow, silence(toPostgres), "connections that lost bytes"},
	{"Silent connections to NATS", 5, slow, silence(toNATS), "connections that lost bytes"},
	{"Postgres crash", 5, quick, (*rig).crashPostgres, "restarts that went through crash recovery"},
	{"Postgres read-only", 5, quick, (*rig).refuseWrites, "refusals logged by workers"},
	{"Standby promoted", 5, quick, (*rig).promote, "new timelines, each while commits waited for the standby"},
	{"NATS leader shut down", 5, quick, (*rig).stopLeader, "other leaders elected"},
	{"SIGKILL of the NATS leader", 5, slow, (*rig).killLeader, "other leaders elected"},
	{"NATS cluster partitioned", 5, slow, (*rig).partition, "other leaders elected"},
	olderStore,
	{"Rolling deploy", 5, slow, (*rig).deploy, "workers drained and replaced"},
}

func quickKinds() []*kind {
	return slices.DeleteFunc(slices.Clone(kinds), func(k *kind) bool { return k.cost == slow })
}

// kindsNamed returns the kinds whose names contain any of the texts.
func kindsNamed(texts ...string) (found []*kind) {
	for _, k := range kinds {
		if slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(k.name, text) }) {
			found = append(found, k)
		}
	}
	return found
}

// planned lists the kinds of fault that a run has.
func (s settings) planned() []*kind {
	if s.kinds == nil {
		return kinds
	}
	return s.kinds
}

var steps = []probe.Step{
	probe.AfterClaim, probe.BeforeMemo, probe.AfterMemo, probe.BeforeIntent, probe.BeforeCall, probe.AfterCall,
	probe.AfterOutcome, probe.BeforeCommit, probe.AfterCommit, probe.BeforeAck, probe.BeforePublish, probe.AfterPublish,
	probe.BeforeSend, probe.AfterSend, probe.BeforeWait, probe.AfterWait, probe.BeforePark, probe.AfterPark,
}

// fault is one entry of the plan.
type fault struct {
	*kind
	// number is its place in the plan, from 1.
	number int
	// choice picks the step, the worker, the stream or the transaction.
	choice int
	// tasks is its share, which is sent once the fault is armed.
	tasks int
	seen  int
	// healed is set once its healing has been noted.
	healed bool
}

// pick goes round the options, since choice counts up within a kind.
func pick[T any](f *fault, options ...T) T { return options[f.choice%len(options)] }

// plan has at least one fault of each kind, and beyond that goes by their weights.
func plan(seed uint64, count int, kinds []*kind) []*fault {
	dice := rand.New(rand.NewPCG(seed, 1))
	counts := make([]int, len(kinds))
	for range count {
		next := 0
		for i, k := range kinds {
			if counts[i]*kinds[next].weight < counts[next]*k.weight {
				next = i
			}
		}
		counts[next]++
	}
	var faults []*fault
	for i, k := range kinds {
		first := dice.IntN(1 << 20)
		for n := range counts[i] {
			faults = append(faults, &fault{kind: k, choice: first + n})
		}
	}
	dice.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	for i, f := range faults {
		f.number = i + 1
	}
	return faults
}

// strikeAll runs the plan. Faults bring the tasks with them, and start only as
// the workers catch up, so both last equally long on any machine.
func (r *rig) strikeAll(ctx context.Context, faults []*fault) error {
	striking, ctx := errgroup.WithContext(ctx)
	striking.SetLimit(overlap)
	share, left := r.feed.work.share, r.tasks
	for _, f := range faults {
		f.tasks = min(share, left)
		left -= f.tasks
		hasRoom := func(context.Context) (bool, error) { return r.feed.hasRoom.Swap(false), nil }
		if err := await(ctx, "the workers to catch up", hasRoom); err != nil {
			striking.Go(func() error { return err })
			break
		}
		striking.Go(func() (err error) {
			start := time.Now()
			if f.seen, err = f.strike(r, ctx, f); err != nil {
				return fmt.Errorf("fault %d, %s: %w", f.number, f.name, err)
			}
			if !f.healed {
				r.noteHealing(f, nil)
			}
			elapsed, sent := time.Since(r.began).Seconds(), r.feed.sent.Load()
			_, _ = fmt.Fprintf(r.progress, "%6.1fs %8d tasks sent, %.0f a second; fault %d of %d took %.1fs: %s\n",
				elapsed, sent, float64(sent)/elapsed, f.number, len(faults), time.Since(start).Seconds(), f.name)
			return nil
		})
	}
	return striking.Wait()
}
