// Longload times long tasks whose submitters each await their result: Semel beside
// Restate, and one build of examples/booking beside another. It needs Linux, and prints Markdown.
//
//	go run -C bench ./longload
//	go run -C bench ./longload -booking /tmp/booking-old,/tmp/booking
//
// Restate's server looks for a new release when it starts, so it is started only where
// there is no network but loopback:
//
//	go build -C bench -o /tmp/longload ./longload
//	sudo unshare -n sh -c 'ip link set lo up && /tmp/longload -restate PATH'
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/semel/semel/internal/dev/devservers"
)

// defaultConcurrency is that of consumer.Config.
const defaultConcurrency = 32

type bench struct {
	servers *devservers.Stack

	turns, inFlight, partitions numbers
	restate, booking, profiles  string
	rounds                      int
	duration                    time.Duration
}

// A contender is started anew for each run.
type contender struct {
	name  string
	start func(context.Context, *system) error
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string) (err error) {
	if len(args) > 0 && args[0] == workerCommand {
		return runWorker(ctx, args[1:])
	}
	b := &bench{turns: numbers{1, 20}, inFlight: numbers{32, 256}, partitions: numbers{1}}
	flags := flag.NewFlagSet("longload", flag.ExitOnError)
	flags.Var(&b.turns, "turns", "turns of a task, each a memo and an effect")
	flags.Var(&b.inFlight, "in-flight", "submitters, each of which awaits its task before it sends the next")
	flags.StringVar(&b.restate, "restate", "", "also time the restate-server at this `path`")
	flags.Var(&b.partitions, "partitions", "Restate's partitions")
	flags.StringVar(&b.booking, "booking", "", "time these builds of examples/booking instead: `path,...`")
	flags.IntVar(&b.rounds, "rounds", 3, "runs of each contender, interleaved")
	flags.DurationVar(&b.duration, "duration", 3*time.Second, "how long the submitters of a run go on")
	flags.StringVar(&b.profiles, "profile", "", "write Semel's CPU profile to this `directory`, and log the statements that cost most")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 || b.rounds < 1 || b.duration <= 0 {
		return errors.New("it takes only flags, and -rounds and -duration must be positive")
	}
	if b.restate != "" {
		if err := requireOnlyLoopback(); err != nil {
			return err
		}
	}
	postgres := devservers.PostgresOptions{Own: true}
	if b.profiles != "" {
		postgres.Settings = map[string]string{"shared_preload_libraries": "pg_stat_statements", "pg_stat_statements.track_planning": "on"}
	}
	if b.servers, err = devservers.Start(ctx, devservers.Options{Postgres: postgres}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.servers.Close()) }()
	return b.compareAll(ctx)
}

func (b *bench) compareAll(ctx context.Context) error {
	fmt.Println("| Load | Contender | Tasks/s | Range | To the first | CPU µs a task: worker | Its store |\n|---|---|---:|---:|---:|---:|---:|")
	if b.booking != "" {
		b.turns = numbers{1}
	}
	for _, turns := range b.turns {
		for _, inFlight := range b.inFlight {
			load := fmt.Sprintf("turns: %d, in flight: %d", turns, inFlight)
			if err := b.compare(ctx, load, inFlight, b.lineUp(turns, inFlight)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *bench) lineUp(turns, inFlight int) (lineUp []contender) {
	if b.booking != "" {
		for path := range strings.SplitSeq(b.booking, ",") {
			lineUp = append(lineUp, b.bookingAt(path))
		}
		return lineUp
	}
	if b.restate != "" {
		for _, partitions := range b.partitions {
			lineUp = append(lineUp, b.restateWith(turns, partitions))
		}
	}
	lineUp = append(lineUp, b.semelWith(turns, 0))
	if inFlight > defaultConcurrency {
		lineUp = append(lineUp, b.semelWith(turns, inFlight))
	}
	return lineUp
}

// compare prints each contender's median run. They take turns, since a machine's speed drifts.
func (b *bench) compare(ctx context.Context, load string, inFlight int, lineUp []contender) error {
	runs := make([][]result, len(lineUp))
	for range b.rounds {
		for i, c := range lineUp {
			res, err := b.measure(ctx, c, inFlight)
			if err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			runs[i] = append(runs[i], res)
		}
	}
	for i, c := range lineUp {
		slices.SortFunc(runs[i], result.compare)
		median, first := runs[i][b.rounds/2], runs[0][b.rounds/2]
		fmt.Printf("| %s | %s | %.0f | %.0f–%.0f | %.2f× | %d | %d |\n", load, c.name, median.rate, runs[i][0].rate, runs[i][b.rounds-1].rate,
			median.rate/first.rate, median.worker.Microseconds(), median.store.Microseconds())
	}
	return nil
}

// numbers is a flag with a list of positive numbers.
type numbers []int

func (n *numbers) String() string { return fmt.Sprint([]int(*n)) }

func (n *numbers) Set(list string) error {
	*n = nil
	for text := range strings.SplitSeq(list, ",") {
		number, err := strconv.Atoi(text)
		if err != nil || number < 1 {
			return fmt.Errorf("%q is not a positive number", text)
		}
		*n = append(*n, number)
	}
	return nil
}
