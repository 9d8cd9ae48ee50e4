package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/semel/semel/internal/dev/process"
)

// Workers and NATS servers are children that run this same program. A variable with
// its settings tells a child what to be.
const workerVariable, nodeVariable = "SEMEL_TORTURE_WORKER", "SEMEL_TORTURE_NODE"

func startChild[Settings any](variable string, s Settings, input io.Reader, raceOptions string) (*process.Process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(s)
	if err != nil {
		return nil, err
	}
	env := []string{variable + "=" + string(encoded), "GORACE=atexit_sleep_ms=0 " + raceOptions, "GOGC=400"}
	return process.Start(process.Options{Path: self, Stdin: input, Env: env})
}

// serveIfChild does not return in a child.
func serveIfChild() {
	serveIfSet(workerVariable, serveWorker)
	serveIfSet(nodeVariable, serveNode)
}

func serveIfSet[Settings any](variable string, serve func(context.Context, Settings) error) {
	encoded := os.Getenv(variable)
	if encoded == "" {
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var s Settings
	err := json.Unmarshal([]byte(encoded), &s)
	if err == nil {
		err = serve(ctx, s)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}
