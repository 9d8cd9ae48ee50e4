// Bench measures Semel beside other ways of doing the same job, on a throwaway
// Postgres and NATS. It prints Markdown on standard output and its progress on
// standard error.
//
//	go run -C bench .                  # everything, in about half an hour
//	go run -C bench . -chart chart.svg
//	go run -C bench . -only throughput -contenders baseline,semel-group -rounds 1 -sweep=false
//
// Relative paths start at bench/. Use -h for all flags.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"syscall"
)

func main() {
	os.Exit(exitCode(os.Args[1:]))
}

func exitCode(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	var err error
	if len(args) > 0 && args[0] == workerCommand {
		err = runWorker(ctx, args[1:])
	} else {
		err = run(ctx, args, os.Stdout, os.Stderr)
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		return 1
	}
	return 0
}

// A measurement is one section of the report.
type measurement struct {
	name   string
	lineUp []string // the contenders that it runs
	extra  []string // those that it runs only when -contenders names them
	run    func(*bench, context.Context, []*contender) error
}

func measurements() []measurement {
	modes := []string{"baseline", "semel-each", "semel-group", "semel-batch"}
	return []measurement{
		{
			name: "throughput", run: (*bench).throughput,
			lineUp: slices.Concat(modes, []string{"semel-pipeline", "tuned", "unprotected", "nats", "watermill", "dbos", "river"}),
			extra:  []string{"semel-sql", "inline-each", "inline-pipeline", "inline-group", "inline-batch"},
		},
		{name: "hot", run: (*bench).hotRows, lineUp: []string{"baseline-hot", "semel-hot"}},
		{name: "fence", run: (*bench).fence, lineUp: slices.Concat(modes[1:], []string{"fenced-each", "fenced-group", "fenced-batch"})},
		{name: "scopes", run: (*bench).scopes, lineUp: append(modes[1:3:3], "semel-pipeline"), extra: modes[3:]},
		{name: "distance", run: (*bench).distance, lineUp: slices.Concat(modes, []string{"semel-pipeline", "tuned"})},
		{name: "order", run: (*bench).order, lineUp: []string{"baseline", "ordered-each", "ordered-group", "ordered-hot", "ordered-behind"}, extra: []string{"ordered-pipeline"}},
		{name: "latency", run: (*bench).latency, lineUp: modes, extra: []string{"semel-pipeline"}},
		{name: "idle", run: (*bench).idle, lineUp: modes[:2], extra: modes[2:]},
		{name: "failing", run: (*bench).failing, lineUp: []string{"baseline", "inline-group", "inline-batch"}, extra: []string{"inline-each", "inline-pipeline"}},
		{name: "long", run: (*bench).long, lineUp: []string{"dbos-long", "semel-long"}},
		{name: "agents", run: (*bench).agents, lineUp: []string{"dbos-agent", "semel-agent"}},
		{name: "copies", run: (*bench).copies, lineUp: append(modes[1:4:4], "semel-long")},
		{name: "limit", run: (*bench).limit, lineUp: []string{"semel-long"}},
		{name: "crowd", run: (*bench).crowd, lineUp: []string{"semel-long"}},
		{name: "sizing", run: (*bench).sizing, lineUp: modes},
		{name: "growth", run: (*bench).growth, lineUp: modes[1:]},
		{name: "snapshot", run: (*bench).snapshot, lineUp: []string{"semel-each", "semel-long", "ordered-group", "stumbling"}, extra: []string{"semel-group", "ordered-hot"}},
		{name: "backlog", run: (*bench).backlog, lineUp: []string{"semel-group"}, extra: []string{"semel-each", "semel-batch"}},
		{name: "allfail", run: (*bench).allFail, lineUp: []string{"inline-each", "inline-group", "inline-group-1000", "inline-batch"}},
		{name: "large", run: (*bench).large, lineUp: []string{"inline-group", "inline-batch"}, extra: []string{"inline-each"}},
		{name: "paused", run: (*bench).paused, lineUp: []string{"inline-group"}, extra: []string{"inline-each", "inline-batch"}},
		{name: "unhandled", run: (*bench).unhandled, lineUp: []string{"inline-each"}, extra: []string{"inline-group", "inline-batch"}},
		{name: "purging", run: (*bench).purging, lineUp: []string{"semel-group"}},
		{name: "stuck", run: (*bench).stuck, lineUp: []string{"semel-group"}},
		{name: "waiting", run: (*bench).waiting, lineUp: []string{"inline-group"}, extra: []string{"inline-each", "inline-batch"}},
		{name: "signals", run: (*bench).signals, lineUp: []string{"inline-each"}, extra: []string{"inline-group", "inline-batch"}},
		{name: "children", run: (*bench).children, lineUp: []string{"inline-each"}, extra: []string{"inline-group", "inline-batch"}},
	}
}

// bench is one run of the command.
type bench struct {
	options
	*rig
	report   *report
	progress *log.Logger
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) (err error) {
	opts, err := parseOptions(args, stderr)
	if err != nil {
		return err
	}
	b := &bench{options: opts, report: &report{w: stdout}, progress: log.New(stderr, "", log.Ltime)}
	if b.rig, err = newRig(ctx, opts.profiles, opts.postgresSettings); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.close()) }()
	b.delay = opts.postgresDelay
	if err := b.describe(ctx); err != nil {
		return err
	}
	for _, m := range opts.measurements {
		b.progress.Print("measuring ", m.name)
		if err := m.run(b, ctx, opts.lineUp(m)); err != nil {
			return fmt.Errorf("%s: %w", m.name, err)
		}
	}
	b.reportConcurrency()
	return b.report.err
}
