package semeltest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/schema/pause"
)

// Run starts the workers, waits until all is quiet, and stops them. Quiet means
// that every task is finished, dead, held or waiting, and every message is sent.
// It waits out retries, snoozes and delays, but no sleep or timeout of package
// await: see [Env.Advance]. It may be called again.
//
// Run fails the test if a handoff lost its key: if a handler sent a task with
// neither its own key nor a derived one, or a child task repeated the very
// effect of its parent. See [Env.AllowNewKey].
func (e *Env) Run() {
	e.t.Helper()
	if err := e.run(); err != nil {
		e.t.Fatalf("semeltest: %v%s", err, e.log.tail())
	}
}

func (e *Env) runUntilQuiet() error {
	e.t.Helper()
	if len(e.workers) == 0 {
		e.t.Fatalf("semeltest: there is no worker to run; declare one with Env.Worker")
	}
	ctx, cancel := e.bounded()
	defer cancel()
	keys, last := e.entryKeys()
	for {
		p := e.start()
		if err := e.awaitQuiet(ctx, p); err != nil {
			p.stop()
			return err
		}
		if !p.crashed() {
			p.stop()
		}
		if !p.crashed() {
			e.reportLostKeys(keys, last)
			return nil
		}
		// Nothing of the dead workers can reach a provider any more, so there is no
		// need to sit out their calls' timeouts and settle times.
		p.awaitCalls(ctx)
		e.readProgress()
		e.Exec(`UPDATE semel.journal_effects SET deadline = now() - interval '1 day' WHERE state = 'calling'`)
		e.deploy()
	}
}

// awaitQuiet also returns when the process crashes.
func (e *Env) awaitQuiet(ctx context.Context, p *process) error {
	e.t.Helper()
	// A look takes several round trips, so they thin out while a lease or a retry is waited for.
	pause := pace.NewBackoff(10*time.Millisecond, 100*time.Millisecond)
	for before := ""; !p.crashed(); {
		select {
		case err := <-p.failed:
			if !p.crashed() {
				return err
			}
		default:
		}
		// Work moves between the broker and Postgres, so one look could miss it.
		// Two that agree on the streams' last messages cannot.
		busy, marks := e.look(p)
		if len(busy) == 0 {
			pause.Reset()
		}
		switch {
		case len(busy) == 0 && marks == before:
			return nil
		case !pause.Wait(ctx):
			return fmt.Errorf("the workers did not come to rest:\n  %s", strings.Join(busy, "\n  "))
		case len(busy) == 0:
			before = marks
		default:
			before = ""
		}
	}
	return nil
}

// look says what is still going on, and where the streams end.
func (e *Env) look(p *process) (busy []string, marks string) {
	e.t.Helper()
	for _, w := range p.workers {
		if err := w.Health(); err != nil {
			return []string{err.Error()}, "" // It may have no durable yet.
		}
	}
	ctx, cancel := e.bounded()
	defer cancel()
	busy, marks = e.dueSchedules()
	for _, c := range e.durables() {
		empty, err := broker.Drained(ctx, e.JetStream, c.Stream, c.Name)
		if e.must("read the backlog of "+c.Name, err); !empty && e.Count(isPaused, c.Stream, c.Name) == 0 {
			busy = append(busy, fmt.Sprintf("%s has %d messages that are not acked", c.Name, max(1, int(c.NumPending)+c.NumAckPending)))
		}
		marks += fmt.Sprint(c.Name, c.Delivered.Consumer, ";")
	}
	return append(busy, collect(e, pgx.RowTo[string], `
		SELECT format('task "%s" of %s is %s', key, consumer, concat_ws(': ', state, nullif(reason, ''), nullif(error, '')))
		FROM semel.task_pending WHERE (state IN ('queued', 'running', 'retrying') OR due_at <= now()) AND NOT behind
			AND (token IS NOT NULL AND due_at > now() OR NOT `+strings.ReplaceAll(pause.Covers("consumer"), "{schema}", "semel")+`)
		UNION ALL SELECT format('a task of %s is about to be woken', consumer) FROM semel.journal_wakeups
		UNION ALL SELECT format('task "%s" of %s has no place in the queue yet', key, consumer) FROM semel.queued_intake
		UNION ALL SELECT format('a task of %s is about to be first in its line', consumer) FROM semel.queued_vacancies
		UNION ALL SELECT format('a message to %s is %s', subject, concat_ws(': ', 'unsent', reason, error)) FROM semel.relay_unsent`)...), marks + "."
}

// durables returns the durable consumers that Semel's workers have bound to.
func (e *Env) durables() (infos []*jetstream.ConsumerInfo) {
	e.t.Helper()
	ctx, cancel := e.bounded()
	defer cancel()
	type binding struct{ Stream, Durable string }
	for _, b := range collect(e, pgx.RowToStructByPos[binding], `SELECT stream, durable FROM semel.task_consumers WHERE stream <> '' ORDER BY name`) {
		c, err := e.JetStream.Consumer(ctx, b.Stream, b.Durable)
		e.must("read consumer "+b.Durable, err)
		infos = append(infos, c.CachedInfo())
	}
	return infos
}

// tasks returns the messages that some worker consumes.
func (e *Env) tasks() (tasks []Message) {
	e.t.Helper()
	for _, c := range e.durables() {
		for _, filter := range broker.Filter(&c.Config) {
			for _, m := range e.Messages(filter) {
				if m.at.stream == c.Stream && !slices.ContainsFunc(tasks, func(t Message) bool { return t.at == m.at }) {
					tasks = append(tasks, m)
				}
			}
		}
	}
	return tasks
}
