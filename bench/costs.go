package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/semel/semel/bench/internal/job"
)

const (
	// allFailTarget bounds the WAL of failing groups, as a multiple of that of single tasks.
	allFailTarget  = 3
	largeRSSTarget = 400e6
)

// allFail shows what it costs to find the tasks to blame, when all are.
func (b *bench) allFail(ctx context.Context, lineUp []*contender) error {
	n := cmp.Or(b.orders, 2000)
	rows := [][]string{{"Contender", "WAL", "Ratio", "Target"}}
	var singly float64
	for _, c := range lineUp {
		res, err := b.tryFresh(ctx, c, func(t *trial) (result, error) { return t.drain(ctx, load{failing: n}) })
		if err != nil {
			return err
		}
		wal := float64(res.wal)
		row := []string{c.label, fmt.Sprintf("%.1f MB", wal/1e6), "", ""}
		if c.name == "inline-each" {
			singly = wal
		} else if singly > 0 {
			row[2], row[3] = times(wal/singly), verdict(fmt.Sprintf("%d×", allFailTarget), wal <= allFailTarget*singly)
		}
		rows = append(rows, row)
	}
	b.report.section("Every task fails", "A backlog of "+whole(n)+" tasks, each of which fails once and is dead.")
	b.report.table(rows)
	return nil
}

func (b *bench) large(ctx context.Context, lineUp []*contender) error {
	n := cmp.Or(b.orders, 1000)
	loads := []struct {
		label   string
		measure func(*trial) error
	}{
		{whole(n) + " results of 1 MiB", func(t *trial) error {
			_, err := t.drainStress(ctx, n, job.Stress{ResultBytes: 1 << 20})
			return err
		}},
		{"One task with 1,100 emits of 1 MB", func(t *trial) error { return t.emitTooMuch(ctx) }},
	}
	rows := [][]string{{"Load", "Contender", "Peak RSS", "Target"}}
	for _, l := range loads {
		for _, c := range lineUp {
			res, err := b.tryFresh(ctx, stressed(c), func(t *trial) (result, error) { return result{}, l.measure(t) })
			if err != nil {
				return err
			}
			rss := float64(res.peakRSS)
			rows = append(rows, []string{l.label, c.label, megabytes(rss), verdict(megabytes(largeRSSTarget), rss < largeRSSTarget)})
		}
	}
	b.report.section("Large results and emits", "The task that emits is past the limit, so it must end dead, with the limit in its error.")
	b.report.table(rows)
	return nil
}

func (t *trial) emitTooMuch(ctx context.Context) error {
	if _, err := sendOthers(ctx, t, job.StressSubject, 1, job.Stress{Emits: 1100, EmitBytes: 1e6}); err != nil {
		return err
	}
	t.sent.parked++
	if err := t.awaitCount(ctx, 1, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`); err != nil {
		return err
	}
	var cause string
	if err := t.db.QueryRow(ctx, `SELECT error FROM semel.task_pending`).Scan(&cause); err != nil {
		return err
	}
	if !strings.Contains(cause, "MiB") {
		return fmt.Errorf("the task's error names no limit: %s", cause)
	}
	return nil
}

func (b *bench) unhandled(ctx context.Context, lineUp []*contender) error {
	const failures = 4
	n := cmp.Or(b.orders, 1000)
	b.report.section("Tasks with no handler", fmt.Sprintf("Retries beside tasks that are parked for a handler which the worker lacks. "+
		"%s tasks fail %d times each, with a backoff of 1 ms, and then succeed.", whole(n), failures))
	for _, c := range lineUp {
		rows, err := b.beside(ctx, c, "Retries/s", crowd{
			size: cmp.Or(b.parked, 200_000), park: (*trial).parkUnhandled,
			work: func(t *trial, ctx context.Context) (float64, error) {
				elapsed, err := t.drainStress(ctx, n, job.Stress{Failures: failures})
				return float64(n*failures) / elapsed.Seconds(), err
			},
		})
		if err != nil {
			return err
		}
		b.report.table(rows)
	}
	return nil
}

// parkUnhandled has the worker park one task, and copies its row.
func (t *trial) parkUnhandled(ctx context.Context, n int) error {
	const unhandled = `reason = 'no_handler'`
	if _, err := sendOthers(ctx, t, job.UnhandledSubject, 1, job.Stress{}); err != nil {
		return err
	}
	if err := t.awaitCount(ctx, 1, `SELECT count(*) FROM semel.task_pending WHERE `+unhandled); err != nil {
		return err
	}
	return t.db.copyRows(ctx, "semel.task_pending", unhandled, `id = gen_random_uuid(), key = gen_random_uuid(), due_at = due_at - n * interval '1 ms'`, n-1)
}
