package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

type options struct {
	measurements     []measurement
	contenders       map[string]*contender
	chosen           []string // empty means every measurement's own line-up
	rounds           int
	duration         time.Duration
	orders           int
	sweep            bool
	keys             int
	parked           int
	chart            string
	profiles         string
	postgresDelay    time.Duration
	postgresSettings map[string]string
}

func parseOptions(args []string, stderr io.Writer) (options, error) {
	o := options{contenders: contenders(), postgresSettings: map[string]string{}}
	var all, only []string
	for _, m := range measurements() {
		all = append(all, m.name)
	}
	names := slices.Sorted(maps.Keys(o.contenders))

	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.Func("only", "run only these `measurements`: "+strings.Join(all, ", "), listOf(all, &only))
	flags.Func("contenders", "run only these `contenders`: "+strings.Join(names, ", "), listOf(names, &o.chosen))
	flags.Func("concurrency", "`name=n,...` fixes contenders' concurrency, in place of their sweep", o.setConcurrency)
	flags.BoolVar(&o.sweep, "sweep", true, "find each contender's best concurrency; otherwise use a preset")
	flags.IntVar(&o.rounds, "rounds", 3, "runs of each contender, interleaved")
	flags.DurationVar(&o.duration, "duration", 3*time.Second, "size each backlog to last about this long")
	flags.IntVar(&o.orders, "orders", 0, "distinct orders in every backlog, in place of sizing it by -duration")
	flags.DurationVar(&o.postgresDelay, "postgres-delay", 0, "add this to each round trip between a worker and Postgres")
	flags.Func("postgres-set", "`name=value` sets a parameter of Postgres, and may be repeated", o.setPostgres)
	flags.IntVar(&o.keys, "keys", 5_000_000, "stored keys in the growth measurement")
	flags.IntVar(&o.parked, "parked", 0, "tasks that are parked or blocked in the unhandled, waiting and order measurements, in place of 200,000, 100,000 and 100,000")
	flags.StringVar(&o.chart, "chart", "", "write the throughput chart, as SVG, to this `path`")
	flags.StringVar(&o.profiles, "cpuprofile", "", "write each contender's last CPU profile to this `directory`; examples/orders has none, so use the inline-* contenders")
	if err := flags.Parse(args); err != nil {
		return o, err
	}

	for _, m := range measurements() {
		if (len(only) == 0 || slices.Contains(only, m.name)) && len(o.lineUp(m)) > 0 {
			o.measurements = append(o.measurements, m)
		}
	}
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case o.rounds < 1 || o.duration <= 0 || o.keys < 1 || o.orders < 0 || o.parked < 0:
		return o, errors.New("-rounds, -duration, -keys, -orders and -parked must be positive")
	case len(o.measurements) == 0:
		return o, errors.New("none of these contenders takes part in these measurements")
	case o.chart != "" && o.measurements[0].name != "throughput":
		return o, errors.New("-chart needs the throughput measurement")
	}
	return o, nil
}

// listOf parses a comma-separated list of known names.
func listOf(known []string, into *[]string) func(string) error {
	return func(value string) error {
		for name := range strings.SplitSeq(value, ",") {
			if !slices.Contains(known, name) {
				return fmt.Errorf("unknown name %q", name)
			}
			*into = append(*into, name)
		}
		return nil
	}
}

func (o *options) setConcurrency(value string) error {
	for pair := range strings.SplitSeq(value, ",") {
		name, number, _ := strings.Cut(pair, "=")
		n, err := strconv.Atoi(number)
		c := o.contenders[name]
		switch {
		case c == nil:
			return fmt.Errorf("unknown contender %q", name)
		case c.mode != "":
			return fmt.Errorf("%s is examples/orders, which runs as it is; set inline-%s", name, c.mode)
		case err != nil || n < 1:
			return fmt.Errorf("%q needs a positive number", pair)
		}
		c.Concurrency, c.sweep = n, nil
	}
	return nil
}

func (o *options) setPostgres(setting string) error {
	name, value, ok := strings.Cut(setting, "=")
	if !ok {
		return errors.New("it must be name=value")
	}
	o.postgresSettings[name] = value
	return nil
}

func (o *options) lineUp(m measurement) []*contender {
	var lineUp []*contender
	for _, name := range slices.Concat(m.lineUp, m.extra) {
		if slices.Contains(o.chosen, name) || len(o.chosen) == 0 && slices.Contains(m.lineUp, name) {
			lineUp = append(lineUp, o.contenders[name])
		}
	}
	return lineUp
}
