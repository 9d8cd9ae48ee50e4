package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/tasks"
)

func (b *bench) waiting(ctx context.Context, lineUp []*contender) error {
	b.report.section("Waiting tasks", "Fresh orders beside tasks that wait three days for a signal. The worker parks one in a hundred "+
		"of those, and the rest are copies of their rows. The idle cost is that of the worker and its Postgres sessions.")
	for _, c := range lineUp {
		if err := b.tune(ctx, c); err != nil {
			return err
		}
		rows, err := b.beside(ctx, c, "Orders/s", crowd{
			size: cmp.Or(b.parked, 100_000), park: (*trial).parkCopies,
			work: func(t *trial, ctx context.Context) (float64, error) {
				res, err := t.drain(ctx, backlogOf(b.size(c, b.duration)))
				return res.rate(), err
			},
		})
		if err != nil {
			return err
		}
		b.report.table(rows)
	}
	return nil
}

// parkWaiting returns the keys of n tasks, once all wait and have been looked at.
func (t *trial) parkWaiting(ctx context.Context, n int) ([]string, error) {
	keys, err := sendOthers(ctx, t, job.WaitSubject, n, struct{}{})
	if err != nil {
		return nil, err
	}
	return keys, t.awaitCount(ctx, n, `SELECT count(*) FROM semel.task_pending
		WHERE state = 'waiting' AND NOT EXISTS (SELECT FROM semel.journal_wakeups)`)
}

func (t *trial) parkCopies(ctx context.Context, n int) error {
	copies := 100
	if n%copies != 0 {
		copies = 1
	}
	if _, err := t.parkWaiting(ctx, n/copies); err != nil {
		return err
	}
	// Each id changes in the same way wherever it appears, so the copies hang together.
	of := func(id string) string { return `md5(` + id + `::text || n)::uuid` }
	own := `id = ` + of("id") + `, key = key || n`
	for _, c := range []struct{ table, where, changes string }{
		{"semel.task_keys", "outcome IS NULL", own},
		{"semel.task_pending", "true", own + `, waits = ARRAY[` + of("waits[1]") + `]`},
		{"semel.journal_waits", "true", own + `, task = ` + of("task") + `, answers = ARRAY[` + of("answers[1]") + `]`},
		{"semel.journal_answers", "true", own + `, waiters = ARRAY[` + of("waiters[1]") + `]`},
	} {
		if err := t.db.copyRows(ctx, c.table, c.where, c.changes, copies-1); err != nil {
			return err
		}
	}
	return nil
}

// A signaller sends the signal that a task waits for.
type signaller struct {
	label  string
	target time.Duration
	send   func(t *trial, client *tasks.Client, key string) error
}

func (b *bench) signals(ctx context.Context, lineUp []*contender) error {
	byTask := func(subject string) func(*trial, *tasks.Client, string) error {
		return func(t *trial, _ *tasks.Client, key string) error {
			_, err := sendOthers(ctx, t, subject, 1, key)
			return err
		}
	}
	signallers := []signaller{
		{"The worker's process", 50 * time.Millisecond, byTask(job.SignalSubject)},
		{"A handler's transaction", 50 * time.Millisecond, byTask(job.SignalInTxSubject)},
		{"Another process", 200 * time.Millisecond, func(_ *trial, client *tasks.Client, key string) error {
			_, err := client.Signal(ctx, nil, key, job.SignalName, time.Now())
			return err
		}},
	}
	n := cmp.Or(b.orders, 100)
	rows := [][]string{{"Contender", "Sent from", "p50", "p99", "Longest", "Target"}}
	for _, c := range lineUp {
		for _, s := range signallers {
			var delays sample
			_, err := b.tryFresh(ctx, stressed(c), func(t *trial) (_ result, err error) {
				delays, err = t.signalEach(ctx, s, n, b.duration/30)
				return result{}, err
			})
			if err != nil {
				return err
			}
			ms := func(q float64) string { return fmt.Sprintf("%.1f", delays.quantile(q)) }
			met := slices.Max(delays) <= float64(s.target.Milliseconds())
			rows = append(rows, []string{c.label, s.label, ms(0.5), ms(0.99), ms(1), verdict(s.target.String(), met)})
		}
	}
	b.report.section("Signals", "From just before Signal is called until the waiting handler has it, in ms, for "+whole(n)+" tasks at random times.")
	b.report.table(rows)
	return nil
}

// signalEach returns how long each of n waiting tasks took to resume, in milliseconds.
// The signals are a random time apart, which spreads them over the worker's polls.
func (t *trial) signalEach(ctx context.Context, s signaller, n int, apart time.Duration) (delays sample, err error) {
	keys, err := t.parkWaiting(ctx, n)
	if err != nil {
		return nil, err
	}
	pool, err := pgxpool.New(ctx, t.db.workerURL)
	if err != nil {
		return nil, err
	}
	defer pool.Close()
	client, err := tasks.New(tasks.Config{Pool: pool})
	if err != nil {
		return nil, err
	}
	for _, key := range keys {
		if err := errors.Join(t.sleep(ctx, rand.N(apart+1)), s.send(t, client, key)); err != nil {
			return nil, err
		}
	}
	if _, err := t.awaitDone(ctx, keys); err != nil {
		return nil, err
	}
	for _, key := range keys {
		delay, err := resultOf[time.Duration](ctx, t, key)
		if err != nil {
			return nil, err
		}
		delays = append(delays, delay.Seconds()*1000)
	}
	return delays, nil
}

func resultOf[T any](ctx context.Context, t *trial, key string) (value T, err error) {
	var encoded []byte
	if err := t.db.QueryRow(ctx, `SELECT result FROM semel.task_keys WHERE key = $1`, key).Scan(&encoded); err != nil {
		return value, err
	}
	err = json.Unmarshal(encoded, &value)
	return value, err
}

func (b *bench) children(ctx context.Context, lineUp []*contender) error {
	// A parent is run once to start its children, and once to take their results.
	const target = 2
	most := cmp.Or(b.orders, 1000)
	rows := [][]string{{"Contender", "Children", "Time", "Runs of the parent", "Target"}}
	for _, c := range lineUp {
		for _, n := range []int{max(1, most/10), most} {
			_, err := b.tryFresh(ctx, stressed(c), func(t *trial) (result, error) {
				start := time.Now()
				keys, err := sendOthers(ctx, t, job.ParentSubject, 1, n)
				if err != nil {
					return result{}, err
				}
				end, err := t.awaitDone(ctx, keys)
				if err != nil {
					return result{}, err
				}
				runs, err := resultOf[int](ctx, t, keys[0])
				rows = append(rows, []string{c.label, whole(n), fmt.Sprintf("%.2f s", end.Sub(start).Seconds()), whole(runs), verdict(whole(target), runs <= target)})
				return result{}, err
			})
			if err != nil {
				return err
			}
		}
	}
	b.report.section("Children", "A parent starts its children, which do nothing, and waits for them all.")
	b.report.table(rows)
	return nil
}
