package consumer_test

import (
	"context"
	"fmt"
	"hash/crc32"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// The set-up that docs/performance.md describes: one broker, and a database and a
// durable for each partition of the subjects.
func TestPartitionsOnTwoDatabases(t *testing.T) {
	first := newRig(t)
	second := *first.Env
	second.DatabaseURL = testenv.MigratedDatabase(t)
	second.Pool = testenv.Pool(t, second.DatabaseURL)
	partitions := []*rig{first, rigOn(t, &second)}
	subjectOf := func(partition int) string { return fmt.Sprintf("tasks.%d.orders.place", partition) }
	start := func(partition int) (stop func()) {
		r := partitions[partition]
		w := r.worker(func(cfg *consumer.Config) { cfg.Durable = fmt.Sprint("orders-", partition) })
		consumer.Handle(w, subjectOf(partition), func(ctx context.Context, tx pgx.Tx, task *orderTask) (receipt, error) {
			return receipt{}, place(ctx, tx, task)
		}, consumer.GroupCommit(64))
		return r.run(w)
	}
	want := make([][]string, len(partitions))
	submitTwice := func(ids []string) {
		for _, id := range ids {
			partition := int(crc32.ChecksumIEEE([]byte(id))) % len(partitions)
			want[partition] = append(want[partition], id)
			for range 2 {
				first.publish(subjectOf(partition), keyed(id), `{"id":"`+id+`"}`)
			}
		}
	}
	awaitAll := func(partition int) {
		r, ids := partitions[partition], want[partition]
		r.waitCount(len(ids), `SELECT coalesce(sum(duplicates), 0) FROM semel.task_keys`)
		r.waitCount(len(ids), `SELECT count(*) FROM semel.relay_sent`)
		r.wantCount(len(ids), `SELECT count(*) FROM orders`)
		r.wantCount(len(ids), `SELECT count(DISTINCT id) FROM orders WHERE id = ANY ($1)`, ids)
	}

	ids := orderIDs(200)
	start(0)
	stop := start(1)
	submitTwice(ids[:100])
	awaitAll(0)
	awaitAll(1)

	// One partition goes on while the other is down, which then catches up.
	stop()
	submitTwice(ids[100:])
	awaitAll(0)
	start(1)
	awaitAll(1)

	keys := map[string]bool{}
	events := first.Messages("EVENTS")
	for _, event := range events {
		keys[string(event.Data)] = true
	}
	wantEqual(t, "events, and distinct ones", [2]int{len(events), len(keys)}, [2]int{len(ids), len(ids)})
}
