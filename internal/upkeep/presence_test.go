package upkeep

import (
	"context"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

func TestACopyIsListedAndItsConsumerSeenWhileItRuns(t *testing.T) {
	env := testenv.New(t)
	must(t, migrations.Up(t.Context(), env.Pool, ""))
	db, err := pg.New(env.Pool, "")
	must(t, err)
	must(t, schema.Register(t.Context(), db, schema.Consumer{Name: "orders", Retention: time.Hour}))
	live := func() []Copy {
		copies, err := LiveCopies(t.Context(), db)
		must(t, err)
		return copies
	}
	must(t, renewCopy(t.Context(), db, self(CopyWorker, "killed long ago"), -2*time.Hour))
	must(t, renewCopy(t.Context(), db, self(CopyWorker, "just killed"), -time.Second))

	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { announce(ctx, db, self(CopyWorker, "orders"), 20*time.Millisecond, testenv.Logger(t)) })
	for range 2 {
		env.Exec(`UPDATE semel.task_consumers SET seen_at = '2001-01-01'`)
		testenv.Eventually(t, "the consumer to be seen", func() bool {
			return testenv.Value[bool](env, `SELECT seen_at > '2002-01-01' FROM semel.task_consumers`)
		})
	}
	if got := live(); len(got) != 1 || got[0].Consumer != "orders" || got[0].PID != os.Getpid() || got[0].Version == "" {
		t.Errorf("the live copies are %+v", got)
	}
	stop()
	running.Wait()
	testenv.Eventually(t, "only the lately lapsed row to be left", func() bool {
		return testenv.Value[string](env, `SELECT string_agg(consumer, ',') FROM semel.upkeep_copies`) == "just killed"
	})
}
