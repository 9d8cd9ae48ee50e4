package consumer_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

// agent's handler opens no transaction, so that its ending can be shared too.
func (r *rig) agent(think longHandler, edits ...func(*consumer.Config)) *consumer.Worker {
	w := r.worker(edits...)
	consumer.HandleLong(w, placeOrder, func(ctx context.Context, task *longTask) (receipt, error) {
		task.Emit("placed", "events.placed", task.Data)
		return receipt{ID: task.Data.ID}, think(ctx, task)
	})
	return w
}

// inTurns makes a memo and then a call, so many times.
func inTurns(turns int, e longEffect) longHandler {
	return func(ctx context.Context, _ *longTask) error {
		for turn := range turns {
			label := fmt.Sprint("turn ", turn)
			cents, err := effect.Memo(ctx, label, func(context.Context) (int, error) { return turn, nil })
			if err != nil {
				return err
			}
			if _, err := e.Do(ctx, label, cents); err != nil {
				return err
			}
		}
		return nil
	}
}

func after(first, then longHandler) longHandler {
	return func(ctx context.Context, task *longTask) error {
		if err := first(ctx, task); err != nil {
			return err
		}
		return then(ctx, task)
	}
}

const (
	crowd    = 40
	doneKeys = `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`
)

// slowly has each statement on a table take a moment, so that writes meet however
// fast the machine is, and notes how many rows each had.
func (r *rig) slowly(event, table string) {
	r.Exec(`CREATE TABLE statements (rows bigint);
		CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN INSERT INTO public.statements SELECT count(*) FROM changed; PERFORM pg_sleep(0.02); RETURN NULL; END'`)
	rows := map[string]string{"INSERT": "NEW", "UPDATE": "NEW", "DELETE": "OLD"}[event]
	r.Exec(`CREATE TRIGGER slowly AFTER ` + event + ` ON semel.` + table + ` REFERENCING ` + rows + ` TABLE AS changed EXECUTE FUNCTION slowly()`)
}

// eachSharedWrite runs a test for each of the writes that long tasks share.
func eachSharedWrite(t *testing.T, test func(t *testing.T, r *rig, event, table string)) {
	t.Parallel()
	for name, on := range map[string][2]string{
		"lease": {"INSERT", "task_pending"}, "memo": {"INSERT", "journal_memos"}, "intent": {"INSERT", "journal_effects"},
		"outcome": {"UPDATE", "journal_effects"}, "ending": {"DELETE", "task_pending"},
	} {
		t.Run(name, func(t *testing.T) { test(t, newRig(t), on[0], on[1]) })
	}
}

func TestWritesThatWaitTogetherShareAStatement(t *testing.T) {
	eachSharedWrite(t, func(t *testing.T, r *rig, event, table string) {
		r.slowly(event, table)
		r.order(orderIDs(crowd)...)
		bank, g := new(longBank), newGate()
		r.run(r.agent(after(longWaiting(g), inTurns(1, bank.blind())), concurrencyOf(crowd)))
		g.waitEntered(t, crowd)
		g.open()
		r.waitCount(crowd, doneKeys)
		r.waitIdle()
		r.wantCount(1, `SELECT (max(rows) > 1 AND sum(rows) = $1)::int FROM statements`, crowd)
		wantEqual(t, "charges and events", [2]int{int(bank.charges.Load()), len(r.Messages("EVENTS"))}, [2]int{crowd, crowd})
	})
}

func TestALockedRowHoldsUpOnlyItsOwnTask(t *testing.T) {
	r := newRig(t)
	r.slowly("INSERT", "journal_effects")
	r.order(orderIDs(crowd)...)
	bank, g := new(longBank), newGate()
	r.run(r.agent(after(longWaiting(g), inTurns(1, bank.blind())), concurrencyOf(crowd), leaseOf(testenv.Timeout)))
	g.waitEntered(t, crowd)
	tx, err := testenv.Pool(t, r.DatabaseURL).Begin(t.Context())
	must(t, err)
	defer func() { _ = tx.Rollback(context.Background()) }()
	_, err = tx.Exec(t.Context(), `SELECT FROM semel.task_pending WHERE key = 'o20' FOR UPDATE`)
	must(t, err)
	g.open()
	r.waitCount(crowd-1, doneKeys)
	must(t, tx.Rollback(t.Context()))
	r.waitCount(crowd, doneKeys)
	wantEqual(t, "charges", bank.charges.Load(), crowd)
}

// That is what a failover does which loses the commit of a lease.
func TestALostKeyAmongOthersIsLeftFreeForTheNextDelivery(t *testing.T) {
	r := newRig(t)
	r.slowly("DELETE", "task_pending")
	r.order(orderIDs(crowd)...)
	g := newGate()
	r.run(r.agent(longWaiting(g), concurrencyOf(crowd), leaseOf(testenv.Timeout)))
	g.waitEntered(t, crowd)
	r.Exec(`DELETE FROM semel.task_pending WHERE key LIKE '%5'; DELETE FROM semel.task_keys WHERE key LIKE '%5'`)
	g.open()
	r.waitCount(crowd-crowd/10, doneKeys+` AND key NOT LIKE '%5'`)
	r.order(orderIDs(crowd)...)
	r.waitCount(crowd, doneKeys)
	r.wantCount(0, `SELECT count(*) FROM semel.task_pending`)
}

// ledgerReads counts the round trips that fetch memos or effects.
type ledgerReads struct{ atomic.Int32 }

func (l *ledgerReads) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	for _, q := range data.Batch.QueuedQueries {
		if strings.Contains(q.SQL, `value FROM "semel".journal_memos`) || strings.Contains(q.SQL, "clock_timestamp() - first_sent_at") {
			l.Add(1)
			break
		}
	}
	return ctx
}

func (*ledgerReads) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*ledgerReads) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}
func (*ledgerReads) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*ledgerReads) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func TestAFreshTaskReadsNothingAndARerunReadsOnce(t *testing.T) {
	r := newRig(t)
	reads, bank := new(ledgerReads), new(longBank)
	config := r.Pool.Config()
	config.ConnConfig.Tracer = reads
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	must(t, err)
	t.Cleanup(pool.Close)

	seen := make(chan int32, 2)
	r.run(r.agent(func(ctx context.Context, task *longTask) error {
		err := inTurns(20*task.Attempt, bank.blind())(ctx, task)
		seen <- reads.Swap(0)
		if err == nil && task.Attempt == 1 {
			return semel.Definite(errLongLost)
		}
		return err
	}, func(cfg *consumer.Config) { cfg.Pool = pool }))
	r.order("o")
	r.waitCount(1, doneKeys)
	wantEqual(t, "reads of each run", [2]int32{<-seen, <-seen}, [2]int32{0, 1})
	wantEqual(t, "charges", bank.charges.Load(), 40)
}

// A task that found the ledger empty calls without reading it again, so the intent
// must notice all that has happened since.
func TestAnUnreadIntentMeetsWhatAReadWouldHave(t *testing.T) {
	t.Parallel()
	const open = `INSERT INTO semel.journal_effects (id, name, scope, key, label, consumer, hop, state, attempt, token, undoable, fingerprint, input, error)
		VALUES (gen_random_uuid(), 'charge', '', 'o', 'other', 'orders', '', 'unknown', 1, gen_random_uuid(), false, '', '1', '')`
	for name, c := range map[string]struct{ meanwhile, state string }{
		"a pause":        {`INSERT INTO semel.journal_breakers VALUES ('charge', 5, '1 hour', now() + interval '1 hour')`, "retrying"},
		"an open effect": {open, "held"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			bank, g := new(longBank), newGate()
			r.run(r.agent(after(longWaiting(g), inTurns(1, bank.blind()))))
			r.order("o")
			g.waitEntered(t, 1)
			r.Exec(c.meanwhile)
			g.open()
			r.waitParked("o", c.state)
			wantEqual(t, "calls", bank.calls.Load(), 0)
		})
	}
	t.Run("the same call by another", func(t *testing.T) {
		r := newRig(t)
		bank, g := new(longBank), newGate()
		r.run(r.agent(after(longWaiting(g), inTurns(1, bank.blind()))))
		r.order("o")
		g.waitEntered(t, 1)
		ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "other"})
		must(t, err)
		_, err = bank.blind().Do(ledger.Context(semel.WithKey(t.Context(), "o")), "turn 0", 0)
		must(t, err)
		g.open()
		r.waitCount(1, doneKeys)
		wantEqual(t, "calls", bank.calls.Load(), 1)
	})
}

func TestATimeoutOfHoursIsRecorded(t *testing.T) {
	r := newRig(t)
	e := new(longBank).blind()
	e.Timeout = 3 * time.Hour
	r.run(r.agent(inTurns(1, e)))
	r.order("o")
	r.waitCount(1, doneKeys)
	r.wantCount(180, `SELECT round(extract(epoch FROM deadline - first_sent_at) / 60)::int FROM semel.journal_effects`)
}

func TestCopiesThatWaitTogetherShareAClaim(t *testing.T) {
	t.Parallel()
	const copies = 300
	for name, worker := range map[string]func(*rig) *consumer.Worker{
		"short": func(r *rig) *consumer.Worker { return each.handle(r.worker(concurrencyOf(2)), place) },
		"long":  func(r *rig) *consumer.Worker { return r.longWorker(longNothing, concurrencyOf(2)) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.slowly("UPDATE", "task_keys")
			for range copies {
				r.publish(placeOrder, keyed("o0"), `{"id":"o0"}`)
			}
			r.publish(placeOrder, keyed("o0"), `{"id":"other"}`)
			r.run(worker(r))
			r.wantOnce(1)
			r.wantCount(1, `SELECT (count(*) < $1)::int FROM statements WHERE rows > 0`, copies)
			r.wantCount(1, `SELECT count(*) FROM semel.task_pending WHERE state = 'conflict'`)
			r.wantCount(copies-1, `SELECT duplicates FROM semel.task_keys`)
		})
	}
}
