// Torture runs real worker processes against real servers while a seeded plan
// of faults strikes them. Then it heals everything, requires that all work
// finishes, and checks that every feature kept its promise.
//
//	go run ./internal/testing/torture -tasks 200000 -faults 500 -seed 1
//
// The seed fixes the plan and the tasks, not the timing. It needs Unix and an
// installed Postgres.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
)

// minShare is the fewest tasks for each fault with which every feature has its turn.
const minShare = 50

type settings struct {
	tasks, faults int
	seed          uint64
	// kinds are the kinds of fault in the plan. Default: all.
	kinds []*kind
	// scenarios is those to play, or nil for all.
	scenarios []*scenario
	// logs is the directory for the workers' logs.
	logs     string
	progress io.Writer
}

func main() {
	serveIfChild()
	s := settings{progress: os.Stderr}
	flag.IntVar(&s.tasks, "tasks", 20_000, "the least number of tasks")
	flag.IntVar(&s.faults, "faults", 40, "the number of faults")
	flag.Uint64Var(&s.seed, "seed", 1, "the seed of the plan")
	flag.StringVar(&s.logs, "logs", "", "a `directory` in which to keep the logs, even of a run that passes")
	flag.Func("kinds", "only the kinds of fault whose names contain one of these comma-separated `texts`", func(texts string) error {
		if s.kinds = kindsNamed(strings.Split(texts, ",")...); s.kinds == nil {
			return errors.New("no kind of fault has such a name")
		}
		return nil
	})
	flag.Func("scenarios", "only the scenarios with these comma-separated `names`, or none", func(names string) (err error) {
		s.scenarios, err = scenariosNamed(names)
		return err
	})
	flag.Parse()
	if err := command(s); err != nil {
		fmt.Fprintln(os.Stderr, "torture:", err)
		os.Exit(1)
	}
}

func command(s settings) (err error) {
	if s.faults < len(s.planned()) || s.tasks < minShare*s.faults {
		return fmt.Errorf("-faults must be at least %d, one of each kind, and -tasks at least %d for each fault", len(s.planned()), minShare)
	}
	debug.SetGCPercent(400) // The proxies live in this process, and share the cores with all else.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if s.logs != "" {
		if err := os.MkdirAll(s.logs, 0o700); err != nil {
			return err
		}
		return torture(ctx, s, os.Stdout)
	}
	if s.logs, err = os.MkdirTemp("", "semel-torture-"); err != nil {
		return err
	}
	if err := torture(ctx, s, os.Stdout); err != nil {
		return fmt.Errorf("%w\nThe workers' logs are in %s", err, s.logs)
	}
	return os.RemoveAll(s.logs)
}

// torture is the whole test: safety under faults, then progress without them.
func torture(ctx context.Context, s settings, out io.Writer) (err error) {
	r, err := newRig(ctx, s)
	defer func() { err = errors.Join(err, r.close()) }()
	if err != nil {
		return err
	}
	sum := summary{settings: s, faults: plan(s.seed, s.faults, s.planned())}

	performances := r.performances()
	group, running := errgroup.WithContext(ctx)
	feeding, stopFeeding := context.WithCancel(running)
	group.Go(func() error { return r.feed.run(feeding) })
	group.Go(func() error { return r.answerQuestions(feeding) })
	group.Go(func() error { r.keepPace(feeding); return nil })
	group.Go(func() error { r.attendToHolds(feeding); return nil })
	group.Go(func() error {
		defer stopFeeding()
		playing, ctx := errgroup.WithContext(running)
		struck := make(chan struct{})
		for _, p := range performances {
			playing.Go(func() error { return p.perform(ctx, r.feed, struck) })
		}
		playing.Go(func() error {
			defer close(struck)
			err := r.strikeAll(ctx, sum.faults)
			sum.underFaults = time.Since(r.began)
			return err
		})
		if err := playing.Wait(); err != nil {
			return err
		}
		return r.finish(running)
	})
	if err := group.Wait(); err != nil {
		return fmt.Errorf("%w\n%s", err, r.describe())
	}
	sum.healing = time.Since(r.began) - sum.underFaults
	if err := r.drainWorkers(ctx); err != nil {
		return err
	}

	sum.verdict, err = r.judge(ctx, performances)
	if err != nil {
		return err
	}
	sum.total = time.Since(r.began)
	sum.print(out, r)
	sum.verdict.recoveries.print(out)
	return sum.verdict.err()
}
