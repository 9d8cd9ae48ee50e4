// Interfaces times each way into Semel beside the bare operation, with a small and a large
// payload, and prints Markdown. It is a program of its own so that gRPC and the MCP SDK
// are not in the memory of the benchmark's workers.
//
//	go run -C bench ./interfaces
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/semel/semel/bench/internal/profile"
)

// An operation is made once for each order.
type operation func(ctx context.Context, o *order) error

// A row is one interface, and what a program would do without it.
type row struct {
	name, bareName string
	timed, bare    operation
	// prepare, if set, comes before timed, off the clock.
	prepare operation
	// idle has each call wait until Semel is idle, and so makes a fifth as many.
	idle bool
}

type options struct {
	calls, small, large int
	pause               time.Duration
	only                *regexp.Regexp
	profile             string
}

func main() {
	o := options{only: regexp.MustCompile("")}
	flag.IntVar(&o.calls, "calls", 100, "calls of each interface at each size")
	flag.IntVar(&o.small, "small", 1000, "`bytes` of a small payload")
	flag.IntVar(&o.large, "large", 200_000, "`bytes` of a large payload")
	flag.DurationVar(&o.pause, "pause", time.Second, "the least time before a message to an idle relay")
	flag.StringVar(&o.profile, "cpuprofile", "", "write a CPU profile to this `file`")
	flag.Func("only", "time only the interfaces that match this `regexp`", func(s string) (err error) {
		o.only, err = regexp.Compile(s)
		return err
	})
	flag.Parse()
	if err := run(context.Background(), o, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, o options, out io.Writer) (err error) {
	if o.calls < 1 {
		return errors.New("-calls must be positive")
	}
	r := new(rig)
	defer func() { err = errors.Join(err, r.close()) }()
	rows, err := r.open(ctx)
	if err != nil {
		return err
	}
	return profile.While(o.profile, func() error { return printTable(ctx, o, rows, out) })
}

func printTable(ctx context.Context, o options, rows []row, out io.Writer) error {
	_, _ = fmt.Fprintf(out, "Median ms of %d calls, one at a time, in turns with the bare operation.\n\n"+
		"| Interface | Bare operation | %d B: bare | Semel | %d B: bare | Semel |\n|---|---|---:|---:|---:|---:|\n", o.calls, o.small, o.large)
	for _, row := range rows {
		if !o.only.MatchString(row.name) {
			continue
		}
		line := "| " + row.name + " | " + row.bareName
		for _, size := range []int{o.small, o.large} {
			bare, timed, err := row.measure(ctx, o, size)
			if err != nil {
				return fmt.Errorf("%s: %w", row.name, err)
			}
			line += fmt.Sprintf(" | %.2f | %.2f", bare, timed)
		}
		_, _ = fmt.Fprintln(out, line, "|")
	}
	return nil
}

// measure returns the two medians, in milliseconds.
func (r row) measure(ctx context.Context, opts options, size int) (bare, timed float64, err error) {
	calls := opts.calls
	if r.idle {
		calls = (calls + 4) / 5
	}
	var times [2][]float64
	for range calls {
		o := newOrder(size)
		if r.prepare != nil {
			if err := r.prepare(o.context(ctx), o); err != nil {
				return 0, 0, err
			}
		}
		if r.idle {
			time.Sleep(opts.pause + rand.N(opts.pause+1))
		}
		for i, operation := range []operation{r.bare, r.timed} {
			ctx, cancel := context.WithTimeout(o.context(ctx), time.Minute)
			start := time.Now()
			err := operation(ctx, o)
			times[i] = append(times[i], time.Since(start).Seconds()*1000)
			cancel()
			if err != nil {
				return 0, 0, err
			}
		}
	}
	median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[calls/2] }
	return median(times[0]), median(times[1]), nil
}
