package main

import (
	"context"
	"encoding/json"
	"flag"
	"os"
	"strings"

	"github.com/semel/semel/bench/internal/profile"
	"github.com/semel/semel/bench/internal/worker"
)

// A contender is a worker process: examples/orders if it has a mode, and
// otherwise this program running a worker.Spec.
type contender struct {
	name, label string
	mode        string
	worker.Spec

	sweep       []int   // concurrencies to try
	target      float64 // the ratio to the baseline that it must reach, if any
	unprotected bool    // it repeats its work for a duplicate
	noRows      bool    // its job has no business write
	fenced      bool    // its stream of events has a fence
	behind      int     // tasks that wait behind a dead one before it is timed

	rate float64 // orders a second, once tuned
}

func contenders() map[string]*contender {
	spec := func(kind worker.Kind, concurrency int) worker.Spec {
		return worker.Spec{Kind: kind, Concurrency: concurrency}
	}
	hot := func(s worker.Spec) worker.Spec {
		s.Hot = true
		return s
	}
	ordered := func(kind worker.Kind, accounts int) worker.Spec { return worker.Spec{Kind: kind, Accounts: accounts} }
	agent := func(kind worker.Kind) worker.Spec {
		return worker.Spec{Kind: kind, Concurrency: agentsAtOnce, Turns: agentTurns, Pool: 16}
	}
	narrow, conns := []int{4, 8, 16, 32}, []int{8, 16, 32, 64}
	byName := map[string]*contender{}
	for _, c := range []*contender{
		{name: "baseline", label: "Hand-written inbox and outbox", Spec: spec(worker.Baseline, 16), sweep: conns},
		{name: "tuned", label: "Hand-written, one round trip for each task", Spec: spec(worker.Tuned, 32), sweep: conns},
		{name: "semel-each", label: "Semel, transaction per task", mode: "each", target: 1},
		{name: "semel-pipeline", label: "Semel, pipelined", mode: "pipeline", target: 2},
		{name: "semel-group", label: "Semel, group commit", mode: "group", target: 3.2},
		{name: "semel-sql", label: "Semel, transaction per task through database/sql", mode: "sql"},
		{name: "semel-batch", label: "Semel, batch handler", mode: "batch", target: 6},
		{name: "unprotected", label: "Unprotected consumer", Spec: spec(worker.Unprotected, 64), sweep: []int{16, 32, 64, 128}, unprotected: true},
		{name: "nats", label: "NATS alone, no database", Spec: spec(worker.NATS, 256), sweep: []int{64, 256, 1024}, unprotected: true, noRows: true},
		{name: "watermill", label: "Watermill, SQL outbox", Spec: spec(worker.Watermill, 8), sweep: narrow},
		{name: "dbos", label: "DBOS Transact", Spec: spec(worker.DBOS, 16), sweep: narrow},
		{name: "river", label: "River", Spec: spec(worker.River, 16), sweep: []int{8, 16, 32, 128}},

		{name: "fenced-each", label: "Semel, transaction per task, fenced", mode: "each", fenced: true},
		{name: "fenced-group", label: "Semel, group commit, fenced", mode: "group", fenced: true},
		{name: "fenced-batch", label: "Semel, batch handler, fenced", mode: "batch", fenced: true},

		{name: "baseline-hot", label: "Hand-written inbox and outbox", Spec: hot(spec(worker.Baseline, 16)), sweep: conns},
		{name: "semel-hot", label: "Semel, group commit", Spec: hot(spec(worker.SemelGroup, 0)), target: 1.5},
		{name: "dbos-long", label: "DBOS Transact, two steps", Spec: spec(worker.DBOSLong, 16), sweep: narrow, noRows: true},
		{name: "semel-long", label: "Semel, one memo and one effect", Spec: spec(worker.SemelLong, 256), sweep: []int{32, 64, 256}, noRows: true, target: 3},
		{name: "dbos-agent", label: "DBOS Transact", Spec: agent(worker.DBOSLong), noRows: true},
		{name: "semel-agent", label: "Semel", Spec: agent(worker.SemelLong), noRows: true, target: 3},

		{name: "ordered-each", label: "Semel, 1,000 keys, transaction per task", Spec: ordered(worker.SemelEach, 1000)},
		{name: "ordered-pipeline", label: "Semel, 1,000 keys, pipelined", Spec: ordered(worker.SemelPipeline, 1000)},
		{name: "ordered-group", label: "Semel, 1,000 keys, group commit", Spec: ordered(worker.SemelGroup, 1000), target: 2},
		{name: "ordered-hot", label: "Semel, one key, group commit", Spec: ordered(worker.SemelGroup, 1), target: 1},
		{name: "ordered-behind", label: "Semel, 1,000 keys and a blocked one, group commit", Spec: ordered(worker.SemelGroup, 1000)},
		{name: "stumbling", label: "Semel, a retry and a delayed, ordered event", Spec: worker.Spec{Kind: worker.SemelEach, Stumbles: true}},

		// The job of examples/orders inside this program, where it can be set up and profiled.
		{name: "inline-each", label: "Semel, transaction per task (inline)", Spec: spec(worker.SemelEach, 0), target: 1},
		{name: "inline-pipeline", label: "Semel, pipelined (inline)", Spec: spec(worker.SemelPipeline, 0), target: 2},
		{name: "inline-group", label: "Semel, group commit (inline)", Spec: spec(worker.SemelGroup, 0), target: 3.2},
		{name: "inline-group-1000", label: "Semel, groups of 1,000 (inline)", Spec: worker.Spec{Kind: worker.SemelGroup, Group: 1000}},
		{name: "inline-batch", label: "Semel, batch handler (inline)", Spec: spec(worker.SemelBatch, 0), target: 6},
	} {
		byName[c.name] = c
	}
	return byName
}

func (c *contender) isSemel() bool {
	return c.mode != "" || strings.HasPrefix(string(c.Kind), "semel-")
}

// workerCommand, as the first argument, makes this program a contender's process.
const workerCommand = "worker"

func runWorker(ctx context.Context, args []string) error {
	var spec worker.Spec
	flags := flag.NewFlagSet(workerCommand, flag.ContinueOnError)
	flags.Func("spec", "the worker, as JSON", func(s string) error { return json.Unmarshal([]byte(s), &spec) })
	path := flags.String("cpuprofile", "", "write a CPU profile to this file")
	if err := flags.Parse(args); err != nil {
		return err
	}
	return profile.While(*path, func() error { return worker.Run(ctx, spec, os.Getenv("DATABASE_URL"), os.Getenv("NATS_URL")) })
}
