package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"testing"
	"time"
)

// limit runs long tasks on three copies that share one limit. The outside call is
// the publishing of the event, so the stream's timestamps are the provider's view.
func (b *bench) limit(ctx context.Context, lineUp []*contender) error {
	const perSecond, copies = 200, 3
	tasks := cmp.Or(b.orders, 3000)
	for _, c := range lineUp {
		limited := *c
		limited.PerSecond, limited.Concurrency, limited.rate = perSecond, 16, 0
		var calls []time.Time
		_, err := b.tryFresh(ctx, &limited, func(t *trial) (result, error) {
			for range copies - 1 {
				other, err := b.start(ctx, &limited, t.db.workerURL)
				if err != nil {
					return result{}, err
				}
				defer other.Kill()
			}
			if _, err := t.drain(ctx, load{orders: fewest}); err != nil { // The new copies warm up.
				return result{}, err
			}
			res, err := t.drain(ctx, load{orders: tasks})
			if err == nil {
				calls, err = t.lastEventTimes(ctx, tasks)
			}
			return res, err
		})
		if err != nil {
			return err
		}
		busiest, used := busiestSecond(calls), float64(tasks-1)/calls[tasks-1].Sub(calls[0]).Seconds()/perSecond
		b.report.section("Limits", fmt.Sprintf("%s long tasks on %d copies, with a limit of %d calls a second.", whole(tasks), copies, perSecond))
		b.report.text("The busiest second, wherever it starts, has %d calls; target %s. The limit is %.1f%% used; target %s.",
			busiest, verdict(whole(perSecond), busiest <= perSecond), 100*used, verdict("90%", used >= 0.9))
	}
	return nil
}

func (t *trial) lastEventTimes(ctx context.Context, n int) ([]time.Time, error) {
	info, err := t.events.Info(ctx)
	if err != nil {
		return nil, err
	}
	times := make([]time.Time, n)
	for i := range times {
		event, err := t.events.GetMsg(ctx, info.State.LastSeq-uint64(i))
		if err != nil {
			return nil, err
		}
		times[i] = event.Time
	}
	slices.SortFunc(times, time.Time.Compare)
	return times, nil
}

func busiestSecond(sorted []time.Time) (most int) {
	first := 0
	for last, at := range sorted {
		for at.Sub(sorted[first]) >= time.Second {
			first++
		}
		most = max(most, last-first+1)
	}
	return most
}

// crowd has far more calls under way than the pool has connections.
func (b *bench) crowd(ctx context.Context, lineUp []*contender) error {
	tasks := cmp.Or(b.orders, 5000)
	for _, c := range lineUp {
		crowded := *c
		crowded.Concurrency, crowded.Pool, crowded.CallTime, crowded.rate = 1000, 4, time.Second, 0
		if testing.Testing() {
			crowded.CallTime = 0 // So that its timeout is the default, which no stall of a busy machine outlasts.
		}
		var parked int
		res, err := b.tryFresh(ctx, &crowded, func(t *trial) (result, error) {
			res, err := t.drain(ctx, load{orders: tasks})
			if err == nil {
				err = t.db.QueryRow(ctx, `SELECT count(*) FROM semel.task_attempts WHERE attempt > 0 OR state <> 'retrying'`).Scan(&parked)
			}
			return res, err
		})
		if err != nil {
			return err
		}
		b.report.section("A crowded pool", fmt.Sprintf("%s long tasks, 1,000 at once, on a pool of 4. A call takes one second of its timeout of two.", whole(tasks)))
		b.report.text("All end in %.1f s. %d are held or spend an attempt; target %s.", res.elapsed.Seconds(), parked, verdict("0", parked == 0))
	}
	return nil
}
