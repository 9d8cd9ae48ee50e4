package consumer_test

import (
	"context"
	"encoding/json"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"weak"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestGroupOfFailingTasksClaimsEachKeyAFewTimes(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		const tasks = 120
		// A sequence is not rolled back, so it counts every insert of a key.
		r.Exec(`CREATE SEQUENCE claims; ALTER TABLE semel.task_keys ADD claim bigint DEFAULT nextval('claims')`)
		r.order("fine")
		r.order(orderIDs(tasks)...)
		size := map[mode]consumer.Option{group: consumer.GroupCommit(1000), batch: consumer.BatchSize(1000)}[m]
		r.run(m.handle(r.worker(m.together(tasks+1)), func(_ context.Context, _ pgx.Tx, task *orderTask) error {
			if task.Key == "fine" {
				return nil
			}
			return semel.Permanent(errBroken)
		}, size))
		r.waitCount(tasks, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
		// Alone, a task claims twice: to run, and to be parked.
		if claims := r.Count(`SELECT last_value FROM claims`); claims > 4*tasks+10 {
			t.Errorf("%d tasks took %d claims", tasks, claims)
		}
	}, group, batch)
}

func TestSharedCommitsAreBoundedInBytes(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		const tasks, size = 24, 700 << 10
		r.order("small")
		r.order(orderIDs(tasks)...)
		one := func(ctx context.Context, tx pgx.Tx, task *orderTask) ([]byte, error) {
			if task.Key == "small" { // So that the others are expected to be small too.
				return nil, place(ctx, tx, task)
			}
			return make([]byte, size), place(ctx, tx, task)
		}
		w := r.worker(m.together(tasks+1), attemptsOf(1))
		if m == group {
			consumer.Handle(w, placeOrder, one, consumer.GroupCommit(256))
		} else {
			consumer.HandleBatch(w, placeOrder, func(ctx context.Context, tx pgx.Tx, tasks []*orderTask) (results [][]byte, _ error) {
				for _, task := range tasks {
					result, err := one(ctx, tx, task)
					if err != nil {
						return nil, err
					}
					results = append(results, result)
				}
				return results, nil
			})
		}
		r.run(w)
		r.wantOnce(tasks + 1)
		if n := r.Count(`SELECT max(n) FROM (SELECT count(*) AS n FROM orders WHERE id <> 'small' GROUP BY tx) t`); n > 3 {
			t.Errorf("one commit had %d results of %d bytes", n, size)
		}

		replies := r.listen("_INBOX.large")
		for _, id := range orderIDs(6) {
			header := keyed(id)
			header.Set("Semel-Reply-To", "_INBOX.large")
			r.publish(placeOrder, header, `{"id":"`+id+`"}`)
		}
		for range 6 {
			wantEqual(t, "bytes replayed", len(testenv.Receive(t, "a reply", replies).Data), size)
		}
	}, group, batch)
}

// bulkyCodec pads each value to a megabyte, and notes the most of them that were in memory at once.
type bulkyCodec struct {
	mu      sync.Mutex
	encoded []weak.Pointer[byte]
	most    int
}

func (*bulkyCodec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func (c *bulkyCodec) Marshal(any) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.encoded) > c.most {
		runtime.GC()
		c.encoded = slices.DeleteFunc(c.encoded, func(p weak.Pointer[byte]) bool { return p.Value() == nil })
		c.most = max(c.most, len(c.encoded))
	}
	data := make([]byte, 1<<20)
	c.encoded = append(c.encoded, weak.Make(&data[0]))
	return data, nil
}

func TestAGroupLetsGoOfTheResultsThatItHasCommitted(t *testing.T) {
	inModes(t, func(t *testing.T, r *rig, m mode) {
		const tasks = 32
		r.order(orderIDs(tasks)...)
		codec := new(bulkyCodec)
		r.run(m.handle(r.worker(m.together(tasks)), func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			_, err := tx.Exec(ctx, `SELECT $1::text`, task.Key)
			return err
		}, consumer.WithCodec(codec)))
		r.waitCount(tasks, `SELECT count(*) FROM semel.task_keys WHERE result IS NOT NULL`)
		codec.mu.Lock()
		defer codec.mu.Unlock()
		if codec.most > tasks/3 {
			t.Errorf("%d of %d results were in memory at once, though a commit takes at most 3", codec.most, tasks)
		}
	}, group, batch, pipelined)
}

func TestTaskThatEmitsTooManyBytesIsDead(t *testing.T) {
	r := newRig(t)
	var runs atomic.Int32
	payload := make([]byte, 1_000_000)
	r.run(each.handle(r.worker(), func(_ context.Context, _ pgx.Tx, task *orderTask) error {
		runs.Add(1)
		for i := range 100 {
			task.Emit(fmt.Sprint("part-", i), "events.part", payload)
		}
		return nil
	}))
	r.order("o")
	r.wantParked("o", "dead", "bad_message", "64 MiB")
	wantEqual(t, "runs", runs.Load(), 1)
}

func TestDeferredTriggersSeeTheSessionsOwnSettings(t *testing.T) {
	t.Parallel()
	const settings = `concat_ws(' ', current_setting('enable_seqscan'), current_setting('enable_bitmapscan'), current_setting('jit'),
		current_setting('plan_cache_mode'))`
	for _, m := range []mode{each, group, batch, "long"} {
		t.Run(string(m), func(t *testing.T) {
			r := newRig(t)
			r.Exec(`CREATE TABLE seen (settings text);
				CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO seen SELECT ` + settings + `; RETURN NULL; END$$;
				CREATE CONSTRAINT TRIGGER note AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()`)
			r.order(orderIDs(6)...)
			if m == "long" {
				r.run(r.longWorker(longNothing))
			} else {
				r.run(m.handle(r.worker(m.together(6)), place))
			}
			r.wantOnce(6)
			r.wantCount(6, `SELECT count(*) FROM seen WHERE settings = `+settings)
		})
	}
}
