package consumer_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
)

func snoozing(_ context.Context, _ pgx.Tx, _ *orderTask) error { return semel.Snooze(time.Hour) }

func TestDuplicateThatTakesOverAnAbandonedTaskOnlyUndoes(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	e := bank.blind()
	stop := r.run(r.longWorker(longThen(longCalling(e, "a"), errBroken), longEffects(e), attemptsOf(1)))
	r.order("o")
	r.waitParked("o", "dead")
	stop()
	// As a worker leaves it that is killed while it undoes. The subject keeps the
	// row from being taken as due before the duplicate comes.
	r.Exec(`UPDATE semel.task_pending SET state = 'running', abandoning = true, attempts = 0, token = gen_random_uuid(), due_at = now(), subject = 'other'`)

	var runs atomic.Int32
	r.run(r.longWorker(func(context.Context, *longTask) error { runs.Add(1); return nil }, longEffects(e)))
	r.order("o")
	r.waitCount(1, longAbandoned)
	r.wantCount(0, `SELECT count(*) FROM orders`)
	wantEqual(t, "runs and refunds", [2]int32{runs.Load(), bank.refunds.Load()}, [2]int32{0, 1})
}

func TestDamagedRowIsParkedAlone(t *testing.T) {
	r := newRig(t)
	stop := r.run(each.handle(r.worker(), snoozing))
	r.order(orderIDs(6)...)
	r.waitCount(6, `SELECT count(*) FROM semel.task_pending WHERE reason = 'snoozed'`)
	stop()
	r.Exec(`UPDATE semel.task_pending SET due_at = now(), stream_seq = CASE key WHEN 'o1' THEN -1 ELSE stream_seq END,
		envelope = CASE key WHEN 'o2' THEN '\x01ff' WHEN 'o3' THEN '\x09' ELSE envelope END`)

	r.run(each.handle(r.worker(attemptsOf(1)), place))
	for _, key := range []string{"o2", "o3"} {
		wantEqual(t, "payload", string(r.wantParked(key, "dead", "undecodable", "damaged envelope").Payload), `{"id":"`+key+`"}`)
	}
	r.wantOnce(4)
	r.wantNoAttemptSpent()
}

func TestSearchForDueTasksPassesOverThoseOfOtherCopies(t *testing.T) {
	r := newRig(t)
	stop := r.run(each.handle(r.worker(), snoozing))
	r.order("o")
	r.waitParked("o", "retrying")
	stop()
	r.Exec(`INSERT INTO semel.task_pending (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning,
			due_at, subject, envelope, stream, stream_seq)
		SELECT gen_random_uuid(), true, 'orders', '', 'k' || n, '', 'retrying', 'no_handler', '', 0, 0, 0, false,
			now() - interval '10 min', 'tasks.other', '\x0100', 'TASKS', n FROM generate_series(1, 100) n`)
	// A task that becomes due behind the cursor is found all the same.
	w := each.handle(r.worker(func(cfg *consumer.Config) { cfg.Lease = time.Second }), place)
	r.run(w)
	r.order("first")
	r.waitCount(1, `SELECT count(*) FROM orders`)
	r.Exec(`UPDATE semel.task_pending SET due_at = now() - interval '20 min' WHERE key = 'o'`)
	r.waitCount(2, `SELECT count(*) FROM orders`)
}
