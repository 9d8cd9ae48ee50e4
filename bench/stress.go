package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel/bench/internal/job"
)

// stressed is an inline contender with the handlers of Semel's own loads as well.
func stressed(c *contender) *contender {
	with := *c
	with.Stress = true
	return &with
}

// sendOthers stores n tasks that are not orders, and returns their keys.
func sendOthers[T any](ctx context.Context, t *trial, subject string, n int, payload T) ([]string, error) {
	data, err := json.Marshal(payload)
	if err != nil {
		return nil, err
	}
	keys := make([]string, n)
	for i := range keys {
		keys[i] = uuid.NewString()
		if _, err := t.js.PublishMsg(ctx, &nats.Msg{Subject: subject, Header: nats.Header{job.KeyHeader: {keys[i]}}, Data: data}); err != nil {
			return nil, err
		}
	}
	t.sent.others += n
	return keys, nil
}

// drainStress times the worker over a backlog of n like tasks, until all are done.
func (t *trial) drainStress(ctx context.Context, n int, s job.Stress) (time.Duration, error) {
	if err := t.preload(ctx, load{}); err != nil {
		return 0, err
	}
	keys, err := sendOthers(ctx, t, job.StressSubject, n, s)
	if err != nil {
		return 0, err
	}
	start := time.Now()
	if _, err := t.tasks.ResumeConsumer(ctx, t.durable); err != nil {
		return 0, err
	}
	end, err := t.awaitDone(ctx, keys)
	return end.Sub(start), err
}

// awaitDone returns the time at which the last of these tasks was done.
func (t *trial) awaitDone(ctx context.Context, keys []string) (last time.Time, err error) {
	// The key is not indexed, and recent tasks are few beside the rows that a load has copied.
	const done = `FROM semel.task_keys WHERE consumer = $2 AND last_seen > now() - interval '1 hour' AND outcome = 'done' AND key = ANY ($1)`
	if err := t.awaitCount(ctx, len(keys), `SELECT count(*) `+done, keys, t.durable); err != nil {
		return last, err
	}
	err = t.db.QueryRow(ctx, `SELECT max(finished_at) `+done, keys, t.durable).Scan(&last)
	return last, err
}

// awaitCount waits until a query counts at least want.
func (t *trial) awaitCount(ctx context.Context, want int, query string, args ...any) error {
	seen, progressed := 0, time.Now()
	for {
		var got int
		if err := t.db.QueryRow(ctx, query, args...).Scan(&got); err != nil {
			return err
		}
		switch {
		case got >= want:
			return nil
		case got > seen:
			seen, progressed = got, time.Now()
		case time.Since(progressed) > patience:
			return fmt.Errorf("stalled at %d of %d: %s", got, want, query)
		}
		if err := t.sleep(ctx, 2*poll); err != nil {
			return err
		}
	}
}

// copyRows stores n copies of each of a table's rows that match a condition. The
// changes are assignments, which may use the number n of the copy.
func (db *database) copyRows(ctx context.Context, table, where, changes string, n int) error {
	_, err := db.Exec(ctx, fmt.Sprintf(`
		CREATE TEMPORARY TABLE copied AS SELECT t.*, n FROM %[1]s t, generate_series(1, %[4]d) n WHERE %[2]s;
		UPDATE copied SET %[3]s;
		ALTER TABLE copied DROP n;
		INSERT INTO %[1]s OVERRIDING SYSTEM VALUE SELECT * FROM copied;
		DROP TABLE copied`, table, where, changes, n))
	if err != nil {
		return err
	}
	_, err = db.Exec(ctx, `VACUUM ANALYZE `+table)
	return err
}

// idleShare is the share of one core that the worker and its Postgres sessions
// use while nothing is sent. It is zero where the system does not say.
func (t *trial) idleShare(ctx context.Context, window time.Duration) (float64, error) {
	before, err := t.cpuTime(ctx)
	if err != nil {
		return 0, err
	}
	if err := t.sleep(ctx, window); err != nil {
		return 0, err
	}
	after, err := t.cpuTime(ctx)
	return (after - before).Seconds() / window.Seconds(), err
}

func (t *trial) cpuTime(ctx context.Context) (time.Duration, error) {
	rows, _ := t.db.Query(ctx, `SELECT pid FROM pg_stat_activity
		WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()`)
	pids, err := pgx.CollectRows(rows, pgx.RowTo[int])
	var total time.Duration
	for _, pid := range append(pids, t.process.PID()) {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		for _, thread := range threads {
			stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", pid, thread.Name()))
			running, _, _ := strings.Cut(string(stat), " ")
			nanoseconds, _ := strconv.ParseInt(running, 10, 64)
			total += time.Duration(nanoseconds)
		}
	}
	return total, err
}

func percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }
