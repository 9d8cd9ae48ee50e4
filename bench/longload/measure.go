package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/internal/dev/process"
)

const (
	warmUp = 500 * time.Millisecond
	// patience is how long a start, or the last task of a run, may take.
	patience = time.Minute
)

// A system is a contender that has been started.
type system struct {
	// submit sends a task, awaits its result and checks it.
	submit func(ctx context.Context, key string) error
	// check, if set, is given the number of tasks once the worker has stopped.
	check  func(ctx context.Context, tasks int) error
	worker *process.Process
	// store lists the processes that keep the records.
	store    func(context.Context) ([]int, error)
	cleanups []func()
}

func (s *system) onClose(cleanup func()) { s.cleanups = append(s.cleanups, cleanup) }

func (s *system) close() {
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
}

func (s *system) startWorker(options process.Options) (err error) {
	if s.worker, err = process.Start(options); err == nil {
		s.onClose(s.worker.Kill)
	}
	return err
}

type result struct {
	rate float64
	// worker and store are CPU time for each task.
	worker, store time.Duration
}

func (r result) compare(other result) int { return cmp.Compare(r.rate, other.rate) }

func (b *bench) measure(ctx context.Context, c contender, inFlight int) (res result, err error) {
	ctx, cancel := context.WithTimeout(ctx, b.duration+patience)
	defer cancel()
	s := new(system)
	defer s.close()
	if err := c.start(ctx, s); err != nil {
		return res, err
	}
	if res, err = s.measure(ctx, inFlight, b.duration); err != nil {
		return res, fmt.Errorf("%w\n%s", err, s.worker.Tail(20))
	}
	return res, nil
}

func (s *system) measure(ctx context.Context, inFlight int, d time.Duration) (res result, err error) {
	if err := s.submit(ctx, uuid.NewString()); err != nil { // The worker may still be starting.
		return res, err
	}
	warm, err := s.load(ctx, inFlight, warmUp)
	if err != nil {
		return res, err
	}
	store, err := s.store(ctx)
	if err != nil {
		return res, err
	}
	workerBefore, storeBefore, start := cpuOf(s.worker.PID()), cpuOf(store...), time.Now()
	tasks, err := s.load(ctx, inFlight, d)
	if err != nil {
		return res, err
	}
	res.rate = float64(tasks) / time.Since(start).Seconds()
	res.worker = (cpuOf(s.worker.PID()) - workerBefore) / time.Duration(tasks)
	res.store = (cpuOf(store...) - storeBefore) / time.Duration(tasks)
	if s.check == nil {
		return res, nil
	}
	return res, errors.Join(s.worker.Drain(ctx), s.check(ctx, 1+warm+tasks))
}

// load has each submitter send one task after another for d, and returns when all have their results.
func (s *system) load(ctx context.Context, submitters int, d time.Duration) (tasks int, err error) {
	var done atomic.Int64
	all, ctx := errgroup.WithContext(ctx)
	end := time.Now().Add(d)
	for range submitters {
		all.Go(func() error {
			for more := true; more; more = time.Now().Before(end) {
				if err := s.submit(ctx, uuid.NewString()); err != nil {
					return err
				}
				done.Add(1)
			}
			return nil
		})
	}
	err = all.Wait()
	return int(done.Load()), err
}

// cpuOf is the user and system time of the processes that still run.
func cpuOf(pids ...int) (total time.Duration) {
	const tick = 10 * time.Millisecond
	for _, pid := range pids {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if err != nil {
			continue
		}
		_, afterName, _ := strings.Cut(string(stat), ") ")
		for _, field := range strings.Fields(afterName)[11:13] {
			ticks, _ := strconv.Atoi(field) // The kernel writes a number.
			total += time.Duration(ticks) * tick
		}
	}
	return total
}
