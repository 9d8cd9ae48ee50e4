package semeltest_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/semeltest"
	"github.com/semel/semel/tasks"
)

// Page and remindPage are the code of docs/schedules.md.
type Page struct {
	After int64 `json:"after"`
}

func remindPage(ctx context.Context, tx pgx.Tx, task *consumer.Task[Page]) (int, error) {
	const pageSize = 1000
	rows, _ := tx.Query(ctx, `SELECT id FROM invoices WHERE NOT paid AND id > $1 ORDER BY id LIMIT $2`, task.Data.After, pageSize)
	ids, err := pgx.CollectRows(rows, pgx.RowTo[int64])
	if err != nil {
		return 0, err
	}
	for _, id := range ids {
		task.Emit(fmt.Sprint("invoice-", id), "tasks.remind.one", id)
	}
	if len(ids) == pageSize {
		task.Emit("next-page", "tasks.remind.page", Page{After: ids[pageSize-1]})
	}
	return len(ids), nil
}

func remindAll(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[int64]) ([]bool, error) {
	ids, roots := make([]int64, len(tasks)), make([]string, len(tasks))
	for i, task := range tasks {
		ids[i], roots[i] = task.Data, task.Root
	}
	_, err := tx.Exec(ctx, `INSERT INTO reminders SELECT * FROM unnest($1::bigint[], $2::text[])`, ids, roots)
	return make([]bool, len(tasks)), err
}

func reminders(env *semeltest.Env, invoices int) {
	env.Exec(`CREATE TABLE invoices (id bigint PRIMARY KEY, paid boolean NOT NULL); CREATE TABLE reminders (invoice bigint, tick text)`)
	env.Exec(`INSERT INTO invoices SELECT id, false FROM generate_series(1, $1::int) id`, invoices)
	env.Worker("reminders", func(cfg consumer.Config) (*consumer.Worker, error) {
		cfg.Lease = max(cfg.Lease, time.Duration(invoices)*time.Millisecond)
		w, err := consumer.New(cfg)
		if err == nil {
			consumer.Handle(w, "tasks.remind.page", remindPage)
			consumer.HandleBatch(w, "tasks.remind.one", remindAll)
		}
		return w, err
	})
	env.Schedule(tasks.Schedule{Name: "remind", Cron: "@every 24h", Subject: "tasks.remind.page", Payload: Page{}})
}

func TestOneTickStartsMoreTasksThanATaskMaySend(t *testing.T) {
	t.Parallel()
	const invoices = 10_500
	env := semeltest.New(t)
	env.Timeout = 5 * time.Minute
	reminders(env, invoices)
	env.Advance(24 * time.Hour)
	env.Run()
	if all, distinct := env.Count(`SELECT count(*) FROM reminders`), env.Count(`SELECT count(DISTINCT invoice) FROM reminders`); all != invoices || distinct != all {
		t.Errorf("%d reminders of %d invoices", all, distinct)
	}
}

func TestAdvanceMovesSchedules(t *testing.T) {
	t.Parallel()
	env := semeltest.New(t)
	reminders(env, 1)
	env.Schedule(tasks.Schedule{Name: "often", Cron: "@every 1s", Subject: "tasks.remind.one", Payload: 7})
	for _, step := range []struct {
		by    time.Duration
		often int
	}{{0, 0}, {20 * time.Second, 20}, {time.Second, 21}} {
		env.Advance(step.by)
		env.Run()
		if got := env.Count(`SELECT count(*) FROM reminders WHERE invoice = 7`); got != step.often {
			t.Fatalf("%d ticks, want %d", got, step.often)
		}
	}
	env.Schedule(tasks.Schedule{Name: "often", Cron: "@every 1s", Subject: "tasks.remind.one", Payload: 7, LatestOnly: true})
	env.Advance(7*24*time.Hour - 21*time.Second)
	env.Run()
	if often, daily := env.Count(`SELECT count(*) FROM reminders WHERE invoice = 7`), env.Count(`SELECT count(DISTINCT tick) FROM reminders WHERE invoice = 1`); often != 22 || daily != 7 {
		t.Errorf("after a week: %d and %d ticks", often, daily)
	}
}
