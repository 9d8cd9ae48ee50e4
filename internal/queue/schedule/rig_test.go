package schedule_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

// monday is where a rig's clock starts.
var monday = time.Date(2026, time.March, 2, 0, 0, 0, 0, time.UTC)

// rig has a clock that only the test moves, and a table of runs with no unique constraint.
type rig struct {
	*testenv.Env
	t      *testing.T
	client *tasks.Client
	admin  *admin.Admin
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{Env: testenv.NewMigrated(t), t: t}
	r.Stream("TASKS", "tasks.>")
	r.Exec(`CREATE TABLE runs (place serial, consumer text, scope text, key text, tick timestamptz, payload text)`)
	r.Exec(`INSERT INTO semel.schedule_clock VALUES ($1)`, monday)
	var err error
	r.client, err = tasks.New(tasks.Config{Pool: r.Pool})
	must(t, err)
	r.admin, err = admin.New(admin.Config{Pool: r.Pool, JetStream: r.JS})
	must(t, err)
	return r
}

func (r *rig) advance(d time.Duration) {
	r.Exec(`UPDATE semel.schedule_clock SET at = at + $1::interval`, d)
	r.lookNow()
}

func (r *rig) lookNow() { r.Exec(`UPDATE semel.schedules SET look_at = now()`) }

func hourly() tasks.Schedule {
	return tasks.Schedule{Name: "report", Cron: "0 * * * *", Subject: "tasks.report", Payload: "a"}
}

func (r *rig) set(s tasks.Schedule) tasks.Ticks {
	r.t.Helper()
	ticks, err := r.client.SetSchedule(r.t.Context(), nil, s)
	must(r.t, err)
	return ticks
}

type tick = consumer.Task[string]

// worker is the settings of one.
type worker struct {
	consumer.Config
	subject string
	options []consumer.Option
	// work, if set, is called before a run is recorded.
	work func(context.Context, *tick) error
}

func (r *rig) start(spec worker) (stop func()) {
	cfg := spec.Config
	cfg.Pool, cfg.JetStream, cfg.Stream, cfg.Logger = testenv.Pool(r.t, r.DatabaseURL), r.JS, "TASKS", testenv.Logger(r.t)
	if cfg.Name == "" {
		cfg.Name = "reports"
	}
	cfg.Alongside = slices.DeleteFunc([]string{"reports", "retired", "slow"}, func(name string) bool { return name == cfg.Name })
	if spec.subject == "" {
		spec.subject = "tasks.report"
	}
	w, err := consumer.New(cfg)
	must(r.t, err)
	consumer.Handle(w, spec.subject, func(ctx context.Context, tx pgx.Tx, t *tick) (int, error) {
		if spec.work != nil {
			if err := spec.work(ctx, t); err != nil {
				return 0, err
			}
		}
		_, err := tx.Exec(ctx, `INSERT INTO runs (consumer, scope, key, tick, payload) VALUES ($1, $2, $3, $4, $5)`, cfg.Name, t.Scope, t.Key, t.Tick(), t.Data)
		return 0, err
	}, spec.options...)
	stop = r.Go(context.Background(), w.Run)
	r.await(1, `SELECT count(*) FROM semel.schedule_consumers WHERE name = $1`, cfg.Name)
	return stop
}

func (r *rig) await(want int, sql string, args ...any) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint(want, " from ", sql), func() bool { return r.Count(sql, args...) == want })
}

func (r *rig) want(want int, sql string, args ...any) {
	r.t.Helper()
	if got := r.Count(sql, args...); got != want {
		r.t.Errorf("%s gives %d, want %d", sql, got, want)
	}
}

// wantRuns waits until nothing is due, and requires the ticks that ran, in their order, as times since monday.
func (r *rig) wantRuns(want ...time.Duration) {
	r.t.Helper()
	r.await(0, `SELECT count(*) FROM semel.schedules, semel.schedule_clock WHERE next_tick <= at`)
	testenv.Eventually(r.t, "the runs", func() bool { return r.Count(`SELECT count(*) FROM runs`) >= len(want) })
	var got []time.Duration
	for _, tick := range testenv.Value[[]time.Time](r.Env, `SELECT ARRAY(SELECT tick FROM runs ORDER BY place)`) {
		got = append(got, tick.Sub(monday))
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("the ticks that ran are %v, want %v", got, want)
	}
}

func hours(from, to int) (all []time.Duration) {
	for h := from; h <= to; h++ {
		all = append(all, time.Duration(h)*time.Hour)
	}
	return all
}

// awaitWaiting returns once the next tick has been found to wait several times over.
func (r *rig) awaitWaiting() {
	r.t.Helper()
	r.await(1, `SELECT count(*) FROM semel.schedules WHERE looks > 10`)
}
