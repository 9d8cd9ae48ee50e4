package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
)

// patience bounds every wait. Only a failing run uses it up.
const patience = 2 * time.Minute

// electionWait bounds a request to NATS: one that meets an election gets no answer.
const electionWait = 3 * time.Second

// await asks until the answer is yes. An error is a no, since any server may
// be down just now.
func await(ctx context.Context, what string, ask func(context.Context) (bool, error)) error {
	for start := time.Now(); ; {
		bounded, cancel := context.WithTimeout(ctx, 30*time.Second)
		yes, err := ask(bounded)
		cancel()
		switch {
		case yes:
			return nil
		case time.Since(start) > patience:
			return errors.Join(fmt.Errorf("waited %s for %s", patience, what), err)
		case !pace.Sleep(ctx, min(10*time.Millisecond+time.Since(start)/20, 50*time.Millisecond)):
			return ctx.Err()
		}
	}
}

func (r *rig) backlog(ctx context.Context, stream, durable string) (waiting, unacked int, err error) {
	ctx, cancel := context.WithTimeout(ctx, electionWait)
	defer cancel()
	c, err := r.js.Consumer(ctx, stream, durable)
	if err != nil {
		return 0, 0, err
	}
	return int(c.CachedInfo().NumPending), c.CachedInfo().NumAckPending, nil
}

// finish waits until no work is left. It only chooses the moment for the
// checker, which does not take Semel's word for anything.
func (r *rig) finish(ctx context.Context) error {
	// Work moves between the broker and Postgres, so one look could miss it.
	const looks = 3
	quiet, lastBusy := 0, time.Now()
	return await(ctx, "all work to finish", func(ctx context.Context) (bool, error) {
		busy, waiting := r.feed.unsent() > 0 || r.helpdesk.unanswered.Load() > 0, false
		var err error
		for _, c := range r.consumers() {
			bounded, cancel := context.WithTimeout(ctx, electionWait)
			empty, failure := broker.Drained(bounded, r.js, c.reads(), c.name)
			cancel()
			busy, err = busy || !empty, errors.Join(err, failure)
		}
		if !busy && err == nil {
			err = r.pool.QueryRow(ctx, `SELECT EXISTS (SELECT FROM semel.task_pending WHERE due_at IS NOT NULL)
				OR EXISTS (SELECT FROM semel.queued_intake) OR EXISTS (SELECT FROM semel.task_pending WHERE behind)
				OR EXISTS (SELECT FROM semel.journal_wakeups) OR EXISTS (SELECT FROM semel.relay_unsent)
				OR EXISTS (SELECT FROM semel.task_pending WHERE state = 'held' AND reason = 'effect_unknown' AND subject = $1)
				OR EXISTS (SELECT FROM `+ticketsSchema+`.task_pending WHERE due_at IS NOT NULL OR state = 'waiting'),
				EXISTS (SELECT FROM semel.task_pending WHERE state = 'waiting')`, string(agent)).Scan(&busy, &waiting)
		}
		if quiet++; busy || err != nil {
			quiet, lastBusy = 0, time.Now()
		}
		// A task that still waits, when nothing is left that could wake it, is for the checker to find.
		return quiet >= looks && (!waiting || time.Since(lastBusy) > 2*lease), err
	})
}

// describe says where the unfinished work is, for a run that failed.
func (r *rig) describe() string {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	rows, _ := r.pool.Query(ctx, `
		SELECT format('%s tasks of %s are %s (%s), such as %s: %s', count(*), consumer, state, reason, min(key), min(error))
		FROM semel.task_pending GROUP BY consumer, state, reason
		UNION ALL SELECT format('%s tasks are behind another', count(*)) FROM semel.task_pending WHERE behind
		UNION ALL SELECT format('%s messages are not placed', count(*)) FROM semel.queued_intake
		UNION ALL SELECT format('%s messages are unsent (%s): %s', count(*), reason, min(error)) FROM semel.relay_outbox GROUP BY reason`)
	lines, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for _, c := range r.consumers() {
		waiting, unacked, failure := r.backlog(ctx, c.reads(), c.name)
		if err = errors.Join(err, failure); failure == nil {
			lines = append(lines, fmt.Sprintf("%s has %d messages waiting and %d not acked", c.name, waiting, unacked))
		}
	}
	for i := range r.workers {
		err = errors.Join(err, r.workers[i].alive())
	}
	if err != nil {
		lines = append(lines, err.Error())
	}
	return strings.Join(lines, "\n")
}
