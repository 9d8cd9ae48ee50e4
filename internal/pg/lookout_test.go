package pg_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
)

// counted is how often a watcher has been called.
type counted struct{ polls, idles atomic.Int32 }

func watchRows(t *testing.T, db *pg.DB, table, name string, every time.Duration) (c *counted, stop func()) {
	t.Helper()
	rows := `FROM ` + table + ` WHERE name = $1::text`
	c, group := new(counted), pace.NewGroup(t.Context())
	group.Go(func(ctx context.Context) {
		db.Watch(ctx, pg.Watch{
			Name: name, Newest: pg.NewestDue(rows), Anything: pg.AnyDue(rows), Every: every,
			Poll: func() { c.polls.Add(1) }, Idle: func(time.Time) { c.idles.Add(1) },
		})
	})
	t.Cleanup(group.Stop)
	return c, group.Stop
}

func TestLookoutTellsEachWatcherOfItsOwnRows(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`CREATE TABLE public.work (name text, due_at timestamptz)`)
	db, err := pg.New(env.Pool, "")
	testenv.Must(t, err)
	first, stopFirst := watchRows(t, db, "public.work", "first", time.Hour)
	second, _ := watchRows(t, db, "public.work", "it's $2", time.Hour)
	testenv.Eventually(t, "a look for both", func() bool { return first.idles.Load() > 0 && second.idles.Load() > 0 })
	wantPoll := func(c *counted, name string) {
		testenv.Eventually(t, "a poll by "+name, func() bool {
			env.Exec(`INSERT INTO public.work VALUES ($1, now())`, name)
			return c.polls.Load() > 0
		})
	}
	wantPoll(first, "first")
	if second.polls.Load() > 0 {
		t.Error("a watcher was told of another's rows")
	}
	stopFirst()
	wantPoll(second, "it's $2")
}

func TestPollsGoOnWhileRowsAreDueOrLooksFail(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`CREATE TABLE public.work AS SELECT 'slow' AS name, now() - interval '1 hour' AS due_at`)
	var all []*counted
	for _, table := range []string{"public.work", "public.missing"} {
		db, err := pg.New(env.Pool, "")
		testenv.Must(t, err)
		c, _ := watchRows(t, db, table, "slow", 600*time.Millisecond)
		all = append(all, c)
	}
	for _, c := range all {
		testenv.Eventually(t, "two polls", func() bool { return c.polls.Load() >= 2 })
		if c.idles.Load() > 0 {
			t.Error("the watcher was told that it is idle")
		}
	}
}
