package schedule_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

const week = 7 * 24 * time.Hour

func TestEveryTickOfAWeekRunsOnceInOrderAndAlone(t *testing.T) {
	r := newRig(t)
	r.set(hourly())
	r.advance(week)
	var running atomic.Int32
	for range 3 {
		r.start(worker{work: func(context.Context, *tick) error {
			if running.Add(1) > 1 {
				t.Error("two ticks ran at once")
			}
			time.Sleep(time.Millisecond)
			running.Add(-1)
			return nil
		}})
	}
	r.wantRuns(hours(1, 168)...)
	if stored := len(r.Messages("TASKS")); stored != 168 {
		t.Errorf("the stream has %d ticks", stored)
	}
}

func TestLatestOnlySkipsTheOthers(t *testing.T) {
	r := newRig(t)
	s := hourly()
	s.LatestOnly = true
	r.set(s)
	r.advance(week + 30*time.Minute)
	r.start(worker{})
	r.wantRuns(week)
	r.advance(time.Hour)
	r.wantRuns(week, week+time.Hour)
}

func TestTicksThatMayOverlapAreStoredOldestFirst(t *testing.T) {
	r := newRig(t)
	s := hourly()
	s.Cron, s.Overlap = "*/5 * * * *", true
	r.set(s)
	r.advance(week)
	release := make(chan struct{})
	for range 2 {
		r.start(worker{work: func(context.Context, *tick) error { <-release; return nil }})
	}
	const ticks = 7 * 24 * 12
	r.await(ticks, `SELECT count(*) FROM semel.relay_sent`)
	close(release)
	r.await(ticks, `SELECT count(DISTINCT tick) FROM runs`)
	r.want(ticks, `SELECT count(*) FROM runs`)
	r.want(0, `SELECT count(*) FROM (SELECT key < lag(key) OVER (ORDER BY stream_seq) AS early FROM semel.relay_sent) s WHERE early`)
}

func TestATickWaitsForOneThatIsHeldAndNotForOneThatIsDead(t *testing.T) {
	for name, cfg := range map[string]consumer.Config{
		"plain":    {},
		"ordered":  {OrderingKey: func(m consumer.Message) (string, error) { return m.Tick().String(), nil }},
		"own keys": {Key: func(m consumer.Message) (string, error) { return string(m.Payload), nil }},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.set(hourly())
			r.advance(3 * time.Hour)
			var mended atomic.Bool
			r.start(worker{Config: cfg, work: func(_ context.Context, t *tick) error {
				switch hour := t.Tick().Hour(); {
				case hour == 1:
					return semel.Permanent(errors.New("no such report"))
				case hour == 2 && !mended.Load():
					return semel.Unknown(errors.New("the mail may have left"))
				}
				return nil
			}})
			r.await(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'held'`)
			r.awaitWaiting()
			r.await(2, `SELECT count(*) FROM semel.relay_sent`)
			mended.Store(true)
			_, err := r.admin.Do(t.Context(), admin.Request{Action: admin.Redrive, Actor: "ada", Filter: admin.Filter{Key: "tick:report:2026-03-02T02:00:00Z"}})
			must(t, err)
			r.wantRuns(hours(2, 3)...)
		})
	}
}

func TestATickWaitsForEachConsumerThatHasAWorker(t *testing.T) {
	r := newRig(t)
	release := make(chan struct{})
	r.start(worker{Config: consumer.Config{Name: "retired"}})()
	r.start(worker{})
	r.start(worker{Config: consumer.Config{Name: "slow", Fair: true}, work: func(context.Context, *tick) error { <-release; return nil }})
	r.await(2, `SELECT count(*) FROM semel.upkeep_copies WHERE consumer <> ''`)
	r.set(hourly())
	r.advance(2 * time.Hour)
	r.await(1, `SELECT count(*) FROM runs`)
	r.await(1, `SELECT count(*) FROM semel.schedules WHERE looks > 15`) // By now each has told how far it has acked.
	r.want(1, `SELECT count(*) FROM semel.relay_sent`)
	close(release)
	r.await(4, `SELECT count(*) FROM runs`)
}

func TestTicksWaitWhileOnlyTheirConsumerIsDown(t *testing.T) {
	r := newRig(t)
	r.start(worker{})()
	r.start(worker{Config: consumer.Config{Name: "other"}, subject: "tasks.other"})
	r.set(hourly())
	r.advance(5 * time.Hour)
	r.awaitWaiting()
	r.wantStuck("no_worker", true)
	r.want(1, `SELECT count(*) FROM semel.relay_sent`)
	r.start(worker{})
	r.wantRuns(hours(1, 5)...)
}

func TestATickDoesNotWaitForOneOfWhichNoTraceIsLeft(t *testing.T) {
	r := newRig(t)
	r.start(worker{Config: consumer.Config{Name: "retired"}})()
	r.set(hourly())
	r.advance(time.Hour)
	stop := r.start(worker{Config: consumer.Config{Retention: time.Second}})
	r.wantRuns(time.Hour)
	r.await(0, `SELECT count(*) FROM semel.task_keys`)
	r.advance(time.Hour)
	r.wantRuns(hours(1, 2)...)
	stop()

	t.Log("a tick that its stream has lost")
	stop = r.start(worker{Config: consumer.Config{Name: "other"}, subject: "tasks.other"})
	r.Exec(`DELETE FROM semel.relay_outbox_sent; DELETE FROM semel.relay_log`)
	r.advance(time.Hour)
	testenv.Eventually(t, "the third tick", func() bool {
		r.Exec(`UPDATE semel.schedule_consumers SET acked_until = now() WHERE (SELECT last_tick FROM semel.schedules) < $1`, monday.Add(3*time.Hour))
		return r.Count(`SELECT count(*) FROM semel.relay_sent`) == 1
	})
	stop()
	stream, err := r.JS.Stream(t.Context(), "TASKS")
	must(t, err)
	must(t, stream.Purge(t.Context()))
	r.advance(time.Hour)
	r.start(worker{})
	r.wantRuns(time.Hour, 2*time.Hour, 4*time.Hour)
}

func TestTicksForAnotherProgramAreNotWaitedFor(t *testing.T) {
	r := newRig(t)
	r.Stream("EVENTS", "events.>")
	s := hourly()
	s.Subject = "events.hour"
	r.set(s)
	r.advance(3 * time.Hour)
	r.start(worker{subject: ">"})
	r.await(3, `SELECT count(*) FROM semel.relay_sent`)
	var got []string
	for _, m := range r.Messages("EVENTS") {
		got = append(got, fmt.Sprint(m.Header.Get("Semel-Tick"), " ", string(m.Data)))
	}
	if want := []string{`2026-03-02T01:00:00Z "a"`, `2026-03-02T02:00:00Z "a"`, `2026-03-02T03:00:00Z "a"`}; !slices.Equal(got, want) {
		t.Errorf("the stream has %q", got)
	}
}

func TestManySchedules(t *testing.T) { manySchedules(t, 500) }

// manySchedules gives each of n schedules two ticks, with three workers.
func manySchedules(t *testing.T, n int) {
	r := newRig(t)
	began := time.Now()
	must(t, pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error {
		for i := range n {
			s := hourly()
			s.Name = fmt.Sprint("report-", i/4)
			if _, err := r.client.SetSchedule(semel.WithScope(t.Context(), fmt.Sprint("tenant-", i%4)), tx, s); err != nil {
				return err
			}
		}
		return nil
	}))
	t.Log("set in", time.Since(began))
	r.advance(2 * time.Hour)
	began = time.Now()
	status, err := r.admin.Status(t.Context())
	must(t, err)
	t.Log("the status of", status.Schedules.Count, "due schedules in", time.Since(began))
	began = time.Now()
	for range 3 {
		r.start(worker{options: []consumer.Option{consumer.GroupCommit(256)}})
	}
	for ran := 1000; ran < 2*n; ran += 1000 { // On a slow machine all of them outlast one wait.
		r.await(1, `SELECT (count(*) >= $1)::int FROM runs`, ran)
	}
	r.await(2*n, `SELECT count(*) FROM runs`)
	t.Log("ran in", time.Since(began))
	r.await(2*n, `SELECT count(*) FROM semel.relay_sent`)
	r.want(n, `SELECT count(*) FROM (SELECT tick > lag(tick) OVER (PARTITION BY scope, split_part(key, ':', 2) ORDER BY place) AS later FROM runs) r WHERE later`)
	listed := 0
	for page := (admin.Page{Limit: 300}); ; {
		list, err := r.admin.Schedules(t.Context(), nil, page)
		must(t, err)
		listed += len(list.Items)
		if page.After = list.Next; page.After == "" {
			break
		}
	}
	if listed != n {
		t.Errorf("%d are listed", listed)
	}
}
