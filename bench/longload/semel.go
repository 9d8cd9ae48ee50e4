package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/process"
)

func serveSemel(ctx context.Context, turns, concurrency int) error {
	w, err := consumer.Connect(ctx, consumer.Setup{}, consumer.Config{Stream: job.TaskStream, Name: "agent", Concurrency: concurrency})
	if err != nil {
		return err
	}
	tool := effect.Effect[string, string]{
		Name: "tool", Call: func(_ context.Context, _, arguments string) (string, error) { return job.UseTool(arguments), nil },
	}
	consumer.HandleLong(w, job.TaskSubject, func(ctx context.Context, task *consumer.LongTask[job.Order]) (answer string, err error) {
		for turn := 1; turn <= turns; turn++ {
			label := strconv.Itoa(turn)
			arguments, err := effect.Memo(ctx, label, func(context.Context) (string, error) { return job.AskModel(task.Data, turn), nil })
			if err != nil {
				return "", err
			}
			if answer, err = tool.Do(ctx, label, arguments); err != nil {
				return "", err
			}
		}
		return answer, nil
	})
	return w.Run(ctx)
}

func connect(url string) (jetstream.JetStream, error) {
	conn, err := nats.Connect(url)
	if err != nil {
		return nil, err
	}
	return jetstream.New(conn)
}

func (b *bench) semelWith(turns, concurrency int) contender {
	name := "Semel, default settings"
	if concurrency > 0 {
		name = fmt.Sprintf("Semel, Concurrency %d", concurrency)
	}
	return contender{name, func(ctx context.Context, s *system) error {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		args := []string{workerCommand, "-turns", strconv.Itoa(turns), "-concurrency", strconv.Itoa(concurrency)}
		if b.profiles != "" {
			args = append(args, "-cpuprofile", filepath.Join(b.profiles, fmt.Sprintf("turns-%d-concurrency-%d.pprof", turns, concurrency)))
		}
		site, err := b.startSemel(ctx, s, process.Options{Path: self, Args: args})
		s.submit = func(ctx context.Context, key string) error {
			order := job.Order{ID: key}
			answer, err := consumer.SubmitAndWait[string](ctx, site.js, job.TaskSubject, key, order)
			return checkAnswer(order, turns, answer, err)
		}
		s.check = func(ctx context.Context, tasks int) error {
			return site.check(ctx, tasks, map[string]int{
				`semel.journal_memos`: tasks * turns, `semel.journal_effects WHERE state = 'done' AND attempt = 1`: tasks * turns,
			})
		}
		return err
	}}
}

// A site is the fresh database and streams of one run.
type site struct {
	db       *pgx.Conn
	js       jetstream.JetStream
	profiled bool
}

func (b *bench) startSemel(ctx context.Context, s *system, worker process.Options) (at site, err error) {
	url, drop, err := b.servers.Postgres.NewDatabase(ctx)
	if err != nil {
		return at, err
	}
	s.onClose(drop)
	if at.db, err = pgx.Connect(ctx, url); err != nil {
		return at, err
	}
	s.onClose(func() { _ = at.db.Close(ctx) }) // Dropping the database ends the session in any case.
	if at.profiled = b.profiles != ""; at.profiled {
		if _, err := at.db.Exec(ctx, `CREATE EXTENSION pg_stat_statements; SELECT pg_stat_statements_reset()`); err != nil {
			return at, err
		}
	}
	if at.js, err = connect(b.servers.NATS.URL()); err != nil {
		return at, err
	}
	s.onClose(at.js.Conn().Close)
	for name, subjects := range map[string]string{job.TaskStream: "tasks.>", job.EventStream: "events.>"} {
		if _, err := at.js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subjects}}); err != nil {
			return at, err
		}
		s.onClose(func() { _ = at.js.DeleteStream(ctx, name) }) // If that fails, the next run's count is wrong.
	}
	s.store = func(ctx context.Context) ([]int, error) {
		rows, _ := at.db.Query(ctx, `SELECT pid FROM pg_stat_activity`)
		return pgx.CollectRows(rows, pgx.RowTo[int])
	}
	worker.Env = append(worker.Env, "DATABASE_URL="+url, "NATS_URL="+b.servers.NATS.URL())
	return at, s.startWorker(worker)
}

// check counts the rows of each relation.
func (at site) check(ctx context.Context, tasks int, rows map[string]int) error {
	if at.profiled {
		if err := at.logStatements(ctx, tasks); err != nil {
			return err
		}
	}
	for relation, want := range rows {
		var got int
		if err := at.db.QueryRow(ctx, `SELECT count(*) FROM `+relation).Scan(&got); err != nil {
			return err
		}
		if got != want {
			return fmt.Errorf("wrong count: %d rows in %s, and not %d", got, relation, want)
		}
	}
	return nil
}

func (at site) logStatements(ctx context.Context, tasks int) error {
	var calls, plans, micros float64
	var statement string
	log.Print("for each task: calls, plans, µs, statement")
	rows, _ := at.db.Query(ctx, `SELECT sum(calls) / $1, sum(plans) / $1, sum(total_plan_time + total_exec_time) * 1000 / $1, coalesce(query, 'all')
		FROM pg_stat_statements GROUP BY ROLLUP (query) HAVING sum(calls) > 20 ORDER BY 3 DESC LIMIT 30`, tasks)
	_, err := pgx.ForEachRow(rows, []any{&calls, &plans, &micros, &statement}, func() error {
		log.Printf("%7.3f %6.3f %7.1f  %.130s", calls, plans, micros, strings.Join(strings.Fields(statement), " "))
		return nil
	})
	return err
}
