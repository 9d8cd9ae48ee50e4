// Progressload measures how progress reaches its readers. A worker, `semel serve`
// and the readers are three processes, beside a throwaway Postgres and NATS.
//
//	go run -C bench ./progressload
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"
)

type options struct {
	tasks, idle int
	duration    time.Duration
	semel       string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if os.Getenv(workerVariable) != "" {
		err = work(ctx)
	} else {
		var o options
		flag.IntVar(&o.tasks, "tasks", 200, "tasks that write at once, each with a reader")
		flag.IntVar(&o.idle, "idle", 5000, "idle readers, each of a task that waits")
		flag.DurationVar(&o.duration, "duration", 10*time.Second, "how long each measurement lasts")
		flag.StringVar(&o.semel, "semel", "", "the `path` of the command semel (default: build it)")
		flag.Parse()
		err = run(ctx, o, os.Stdout)
	}
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "progressload:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options, out io.Writer) (err error) {
	if o.tasks < 1 || o.idle < 1 || o.duration < 2*eventEvery {
		return errors.New("-tasks, -idle and -duration must be positive")
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute+4*o.duration)
	defer cancel()
	r := &rig{semel: o.semel}
	defer func() { err = errors.Join(err, r.close()) }()
	if err := r.open(ctx); err != nil {
		return err
	}
	fmt.Fprintf(out, "| Tasks that write %d events a second | Events read | Median delay | 99th percentile | Longest |\n|---:|---:|---:|---:|---:|\n", time.Second/eventEvery)
	for _, load := range []options{{tasks: 1, duration: o.duration / 2}, o} {
		delays, err := r.stream(ctx, load.tasks, load.duration)
		if err != nil {
			return err
		}
		at := func(percent int) int64 { return delays[(len(delays)-1)*percent/100].Milliseconds() }
		fmt.Fprintf(out, "| %d | %d | %d ms | %d ms | %d ms |\n", load.tasks, len(delays), at(50), at(99), at(100))
	}
	idle, err := r.idle(ctx, o.idle, o.duration)
	if err != nil {
		return err
	}
	perSecond := func(n float64) float64 { return n / o.duration.Seconds() }
	fmt.Fprintf(out, "\n| Idle readers | The server's peak memory | Transactions/s | Statements/s | Postgres is busy | Median delay of a first event |\n|---:|---:|---:|---:|---:|---:|\n"+
		"| %d | %d MB | %.1f | %.1f | %.0f ms/s | %d ms |\n", o.idle, idle.peakBytes/1e6,
		perSecond(float64(idle.Transactions)), perSecond(float64(idle.Statements)), perSecond(idle.busyMillis), idle.firstEvent.Milliseconds())
	return nil
}
