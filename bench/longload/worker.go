package main

import (
	"context"
	"flag"
	"fmt"

	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/bench/internal/profile"
)

// workerCommand, as the first argument, makes this program a contender's worker.
const workerCommand = "worker"

func runWorker(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet(workerCommand, flag.ExitOnError)
	turns := flags.Int("turns", 1, "turns of a task")
	concurrency := flags.Int("concurrency", 0, "Semel's Concurrency")
	restate := flags.Bool("restate", false, "serve Restate")
	path := flags.String("cpuprofile", "", "write a CPU profile to this file")
	if err := flags.Parse(args); err != nil {
		return err
	}
	return profile.While(*path, func() error {
		if *restate {
			return serveRestate(ctx, *turns)
		}
		return serveSemel(ctx, *turns, *concurrency)
	})
}

// checkAnswer is for the result of an agent's task, which is that of its last tool.
func checkAnswer(order job.Order, turns int, answer string, err error) error {
	if err == nil && answer != job.UseTool(job.AskModel(order, turns)) {
		return fmt.Errorf("order %s has the result %q", order.ID, answer)
	}
	return err
}
