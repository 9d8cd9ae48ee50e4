//go:build slow || deployment

package consumer_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// noDrain spares the test's end the wait for tasks that cannot finish.
func noDrain(cfg *consumer.Config) { cfg.DrainTimeout = time.Millisecond }

// A sequence is not rolled back, so it counts the refusals.
func TestOneWritesFailureIsNotItsNeighbours(t *testing.T) {
	eachSharedWrite(t, func(t *testing.T, r *rig, event, table string) {
		r.slowly(event, table)
		r.Exec(`CREATE SEQUENCE refusals;
			CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
				IF coalesce(NEW.key, OLD.key) LIKE '%5' THEN PERFORM nextval('public.refusals'); RAISE 'refused'; END IF; RETURN NULL; END $$;
			CREATE TRIGGER refuse AFTER ` + event + ` ON semel.` + table + ` FOR EACH ROW EXECUTE FUNCTION refuse()`)
		r.order(orderIDs(crowd)...)
		bank, g := new(longBank), newGate()
		var runs atomic.Int32
		count := func(_ context.Context, task *longTask) error {
			if !strings.HasSuffix(task.Key, "5") {
				runs.Add(1)
			}
			return nil
		}
		r.run(r.agent(after(count, after(longWaiting(g), inTurns(1, bank.blind()))), concurrencyOf(crowd), leaseOf(testenv.Timeout), noDrain))
		const refused = crowd / 10
		testenv.Eventually(t, "the tasks to start", func() bool { return runs.Load() >= crowd-refused })
		g.open()

		r.waitCount(crowd-refused, doneKeys)
		r.waitCount(1, `SELECT (last_value >= $1)::int FROM refusals`, refused)
		wantEqual(t, "runs of the others", runs.Load(), crowd-refused)
		r.wantCount(0, `SELECT count(*) FROM semel.task_attempts WHERE key NOT LIKE '%5'`)
		r.wantCount(0, `SELECT sum(duplicates) FROM semel.task_keys WHERE key NOT LIKE '%5'`)
	})
}

func TestALostLeaseAmongOthersMakesNoCall(t *testing.T) {
	r := newRig(t)
	r.slowly("INSERT", "journal_effects")
	r.order(orderIDs(crowd)...)
	bank, g := new(longBank), newGate()
	r.run(r.agent(after(longWaiting(g), inTurns(1, bank.blind())), concurrencyOf(crowd), leaseOf(testenv.Timeout), noDrain))
	g.waitEntered(t, crowd)
	r.Exec(`UPDATE semel.task_pending SET token = gen_random_uuid(), due_at = 'infinity' WHERE key LIKE '%5'`)
	g.open()
	r.waitCount(crowd-crowd/10, doneKeys)
	r.wantCount(0, `SELECT count(*) FROM semel.journal_effects WHERE key LIKE '%5'`)
	wantEqual(t, "charges", bank.charges.Load(), crowd-crowd/10)
}

func TestMemosPastWhatOneReadBringsAreReplayedToo(t *testing.T) {
	r := newLoneRig(t)
	var made atomic.Int32
	r.run(r.agent(func(ctx context.Context, task *longTask) error {
		for _, name := range []string{"a", "b", "c"} {
			want := strings.Repeat(name, 6<<20)
			got, err := effect.Memo(ctx, name, func(context.Context) (string, error) { made.Add(1); return want, nil })
			if err != nil || got != want {
				return semel.Permanent(fmt.Errorf("got %d bytes and %w", len(got), err))
			}
		}
		if task.Attempt == 1 {
			return semel.Definite(errLongLost)
		}
		return nil
	}, leaseOf(testenv.Timeout)))
	r.order("o")
	r.waitCount(1, doneKeys)
	wantEqual(t, "memos made", made.Load(), 3)
}
