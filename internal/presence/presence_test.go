package presence

import (
	"context"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/internal/store"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

func TestACopyIsListedAndItsConsumerSeenWhileItRuns(t *testing.T) {
	env := testenv.New(t)
	must(t, migrations.Up(t.Context(), env.Pool, ""))
	s, err := store.New(env.Pool, "")
	must(t, err)
	must(t, s.Register(t.Context(), store.Consumer{Name: "orders", Retention: time.Hour}))
	live := func() []store.Copy {
		copies, err := s.LiveCopies(t.Context())
		must(t, err)
		return copies
	}
	must(t, s.RenewCopy(t.Context(), self(store.CopyWorker, "killed long ago"), -2*time.Hour))
	must(t, s.RenewCopy(t.Context(), self(store.CopyWorker, "just killed"), -time.Second))

	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { announce(ctx, s, self(store.CopyWorker, "orders"), 20*time.Millisecond, testenv.Logger(t)) })
	for range 2 {
		env.Exec(`UPDATE semel.consumers SET seen_at = '2001-01-01'`)
		testenv.Eventually(t, "the consumer to be seen", func() bool {
			return testenv.Value[bool](env, `SELECT seen_at > '2002-01-01' FROM semel.consumers`)
		})
	}
	if got := live(); len(got) != 1 || got[0].Consumer != "orders" || got[0].PID != os.Getpid() || got[0].Version == "" {
		t.Errorf("the live copies are %+v", got)
	}
	stop()
	running.Wait()
	testenv.Eventually(t, "only the lately lapsed row to be left", func() bool {
		return testenv.Value[string](env, `SELECT string_agg(consumer, ',') FROM semel.copies`) == "just killed"
	})
}
