package progress_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/tasks"
)

// echo says each message that it gets, until "bye".
func echo(ctx context.Context, _ *job) (string, error) {
	for {
		said, err := await.Next[string](ctx, "chat", time.Hour)
		if err != nil || said == "bye" {
			return "", err
		}
		if err := say(ctx, "text", said); err != nil {
			return "", err
		}
	}
}

func TestAReaderSeesEachStateUpToTheEnding(t *testing.T) {
	r := newRig(t)
	p := r.open("k")
	p.readUntil(func() bool { return p.state.Phase == tasks.Unknown })
	r.start(echo)
	p.readToWait("chat #1")
	_, err := r.tasks.Cancel(t.Context(), nil, "k", "enough")
	must(t, err)
	last := p.readToEnd().id
	if p.readToEnd(); p.state.Phase != tasks.GivenUp || p.state.Reason != "cancelled" || p.id != last {
		t.Errorf("it ended as %+v, with the id %s and then %s", p.state, last, p.id)
	}
}

func TestFollowEndsWithAnError(t *testing.T) {
	r := newRig(t)
	lastError := func(ctx context.Context, key, id string) (err error) {
		for _, err = range r.tasks.Follow(ctx, key, id) {
		}
		return err
	}
	for _, id := range []string{"7", "0-0-0 ", "0--1-0", "-1-0-0", "ffffffff-0-0", "0-ffffffffffffffff-0", strings.Repeat("0", 1<<20)} {
		if err := lastError(t.Context(), "k", id); !errors.Is(err, tasks.ErrBadEventID) {
			t.Errorf("the id %.40q gives %v", id, err)
		}
	}
	wantRefused(t, lastError(t.Context(), "", ""), "key")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := lastError(ctx, "k", ""); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a context that has ended gives %v", err)
	}
}

func TestAReaderSeesOnlyItsScope(t *testing.T) {
	r := newRig(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		return "", say(ctx, "text", semel.FromContext(ctx).Scope)
	}))
	pages := map[string]*page{}
	for _, scope := range []string{"ann", "bob"} {
		p := r.open("k")
		p.ctx, pages[scope] = semel.WithScope(t.Context(), scope), p
		must(t, consumer.Submit(p.ctx, r.JS, "tasks.job", "k", 0))
		p.readToEnd().want("text: " + scope)
	}
	pages["bob"].id = pages["ann"].id
	pages["bob"].readToEnd().want("text: bob", "all")
}

func TestReadersShareOneConnectionAndASlowOneHoldsNone(t *testing.T) {
	r := newRig(t)
	config := r.Pool.Config()
	config.MaxConns, config.MinConns = 1, 0
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec // As behind a pooler.
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	defer pool.Close()
	client, err := tasks.New(tasks.Config{Pool: pool})
	must(t, err)
	words := strings.Repeat("word ", 600)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) { return "", say(ctx, "text", words) }, func(cfg *consumer.Config) { cfg.Pool = pool }))

	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	defer cancel()
	var quick, slow sync.WaitGroup
	othersDone := make(gate)
	read := func(key string, each func()) {
		p := r.open(key)
		for event, err := range client.Follow(ctx, key, "") {
			if err != nil {
				t.Error(err)
				return
			}
			if p.apply(event); p.events > 0 {
				each()
			}
		}
		p.want("text: " + strings.TrimSpace(words))
	}
	slow.Go(func() { read("0", func() { othersDone.pass(ctx) }) })
	for i := range 12 {
		quick.Go(func() { read(fmt.Sprint(i/2), func() {}) })
	}
	for i := range 6 {
		r.submit(fmt.Sprint(i))
	}
	quick.Wait()
	close(othersDone)
	slow.Wait()
}

func TestAReaderStartsAgainAfterPostgresHasLostItsEvents(t *testing.T) {
	r := newRig(t)
	r.start(echo)
	r.send("1", "a")
	p := r.open("k").readToWait("chat #2")
	r.Exec(`CREATE TABLE backup AS SELECT * FROM semel.progress_logs`)
	r.send("2", "b")
	p.readToWait("chat #3")
	r.Exec(`DELETE FROM semel.progress_logs; INSERT INTO semel.progress_logs SELECT * FROM backup;
		DELETE FROM semel.progress_events WHERE index > 0;
		UPDATE semel.journal_answers SET value = '"x y"' WHERE value = '"b"'`)
	r.send("3", "bye")
	r.open("k").readToEnd()
	p.readToEnd().want("text: a x y", "all")
}

func TestProgressGoesWithItsTask(t *testing.T) {
	for name, remove := range map[string]func(*rig){
		"erased": func(r *rig) {
			operator, err := admin.New(admin.Config{Pool: r.Pool})
			must(r.t, err)
			_, err = operator.Erase(r.t.Context(), admin.EraseRequest{Key: "k", Actor: "test"})
			must(r.t, err)
		},
		"purged": func(r *rig) {
			r.Exec(`UPDATE semel.task_keys SET last_seen = now() - interval '2 hours' WHERE key = 'k'`)
			_, err := task.PurgeRound(r.t.Context(), r.DB(), schema.Consumer{Name: "jobs", Stream: "TASKS", Retention: time.Hour}, time.Time{}, 100)
			must(r.t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			stop := r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				return "", cmp.Or(say(ctx, "text", "a"), sayInMemo(ctx, "text", "b"))
			}))
			r.submit("k")
			r.submit("other")
			p := r.open("k").readToEnd()
			r.open("other").readToEnd()
			stop()
			remove(r)
			p.readText("").want("", "all")
			r.open("other").readToEnd().want("text: a b")
			r.WantRows(`SELECT count(*) FROM semel.progress_logs UNION ALL SELECT count(*) FROM semel.progress_events
				UNION ALL SELECT count(*) FROM semel.progress_steps`, "1", "2", "1")
		})
	}
}

func TestAnIdleKeyAmongManyIsNotLeftOut(t *testing.T) {
	r := newRig(t)
	r.start(echo)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout)
	var crowd, connected sync.WaitGroup
	defer crowd.Wait()
	defer cancel()
	for i := range 120 {
		connected.Add(1)
		crowd.Go(func() {
			done := sync.OnceFunc(connected.Done)
			for _, err := range r.tasks.Follow(ctx, fmt.Sprint("idle-", i), "") {
				if err != nil && ctx.Err() == nil {
					t.Error(err)
				}
				done()
			}
		})
	}
	connected.Wait()
	p, sender := r.open("k"), r.newClient()
	for event, err := range r.tasks.Follow(ctx, "k", "") {
		must(t, err)
		if p.apply(event); p.state.Phase == tasks.Waiting {
			_, err := sender.Send(ctx, nil, "k", "chat", fmt.Sprint(p.events), []string{"a", "bye"}[p.events])
			must(t, err)
		}
	}
	p.want("text: a")
}

func TestAPurgeThatRunsOutOfTimeTakesFewerKeys(t *testing.T) {
	r := newRig(t)
	stop := r.run(r.worker(func(ctx context.Context, _ *job) (string, error) { return "", say(ctx, "text", "a") }))
	for _, key := range []string{"k", "slow"} {
		r.submit(key)
		r.open(key).readToEnd()
	}
	stop()
	r.Exec(`UPDATE semel.task_keys SET last_seen = now() - interval '9 hours' + length(key) * interval '1 hour'`)
	tx, err := r.Pool.Begin(t.Context())
	must(t, err)
	defer tx.Rollback(t.Context())
	_, err = tx.Exec(t.Context(), `SELECT FROM semel.progress_logs WHERE key = 'slow' FOR UPDATE`)
	must(t, err)
	purge := task.WorkerPurge(r.DB(), schema.Consumer{Name: "jobs", Stream: "TASKS", Retention: time.Hour},
		func(context.Context) (time.Time, error) { return time.Time{}, nil })
	testenv.Eventually(t, "the first key is purged", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		_, _ = purge.Delete(ctx, 2)
		return r.Count(`SELECT count(*) FROM semel.task_keys`) == 1
	})
}
