package consumer_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
	"github.com/semel/semel/internal/testing/testenv"
)

const retentionKeys = `SELECT count(*) FROM semel.task_keys WHERE key = $1`

func retentionOf(d time.Duration) func(*consumer.Config) {
	return func(cfg *consumer.Config) { cfg.Retention = d }
}

// retentionAge makes all that is stored older.
func (r *rig) retentionAge(by time.Duration) {
	r.Exec(`WITH effects AS (UPDATE semel.journal_effects SET created_at = created_at - $1::interval, updated_at = updated_at - $1::interval),
			memos AS (UPDATE semel.journal_memos SET created_at = created_at - $1::interval),
			attempts AS (UPDATE semel.task_attempts SET at = at - $1::interval)
		UPDATE semel.task_keys SET last_seen = last_seen - $1::interval`, by)
}

// retentionPurge is one purge with no backlog, under a retention of a day. The
// stream is empty for a program with no worker.
func (r *rig) retentionPurge(stream string, limit int) int {
	r.t.Helper()
	db, err := pg.New(r.Pool, "")
	must(r.t, err)
	deleted, err := task.PurgeRound(r.ctx(), db, schema.Consumer{Name: "orders", Stream: stream, Retention: 24 * time.Hour}, time.Time{}, limit)
	must(r.t, err)
	return deleted
}

func TestRetentionHoldsWhatARewoundConsumerWouldRepeat(t *testing.T) {
	r := newRig(t)
	stop := r.run(each.handle(r.worker(retentionOf(400*time.Millisecond)), place))
	r.order("o1", "o2")
	r.waitCount(2, `SELECT count(*) FROM orders`)
	r.waitCount(0, `SELECT count(*) FROM semel.task_keys`)
	stop()

	must(t, r.JS.DeleteConsumer(r.ctx(), "TASKS", "orders"))
	r.order("new")
	r.run(each.handle(r.worker(), place))
	r.wantParked("o1", "held", "too_old", "may have run before")
	r.wantParked("o2", "held", "too_old", "may have run before")
	r.waitIdle()
	r.wantCount(3, `SELECT count(*) FROM orders`)
	r.longOperate(admin.Redrive, "o1")
	r.waitCount(4, `SELECT count(*) FROM orders`)
}

// A claim that waits for a purge must read the watermark that the purge leaves.
func TestRetentionHoldsACopyWhoseKeyIsPurgedDuringItsClaim(t *testing.T) {
	t.Parallel()
	const retention = 2 * time.Second
	for name, agesInLine := range map[string]bool{"old when pulled": false, "ages while it waits for a connection": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			stop := r.run(each.handle(r.worker(), place))
			r.order("o1")
			r.wantOnce(1)
			stop()
			r.Exec(`UPDATE semel.task_keys SET last_seen = now() + interval '1 day'`) // Out of reach of the worker's own purges.
			purge, err := r.Pool.Begin(r.ctx())
			must(t, err)
			defer purge.Rollback(context.Background())
			_, err = purge.Exec(r.ctx(), `DELETE FROM semel.task_keys`)
			must(t, err)

			entered, release := make(chan struct{}), make(chan struct{})
			enter := sync.OnceFunc(func() { close(entered) })
			w := each.handle(r.worker(new(chains).queueing(t), retentionOf(retention)),
				placeThen(func(ctx context.Context, _ pgx.Tx, _ *orderTask) error {
					enter()
					select {
					case <-release:
					case <-ctx.Done():
					}
					return ctx.Err()
				}))
			if agesInLine {
				r.order("ahead")
				r.run(w)
				testenv.Receive(t, "a task has the only connection", entered)
			}
			r.order("o1")
			sent := time.Now()
			testenv.Eventually(t, "the copy is old", func() bool { return time.Since(sent) > retention/2 })
			if close(release); !agesInLine {
				r.run(w)
			}

			r.waitCount(1, `SELECT count(*) FROM pg_stat_activity WHERE $1::int = ANY (pg_blocking_pids(pid))
				AND query LIKE '%INSERT INTO%keys%'`, purge.Conn().PgConn().PID())
			_, err = purge.Exec(r.ctx(), `UPDATE semel.task_consumers SET watermark = clock_timestamp()`)
			must(t, errors.Join(err, purge.Commit(r.ctx())))
			r.waitAcked()
			r.wantCount(1, `SELECT count(*) FROM orders WHERE id = 'o1'`)
			r.wantParked("o1", "held", "too_old", "may have run before")
		})
	}
}

func TestRetentionNeverPassesTheBacklog(t *testing.T) {
	r := newRig(t)
	// A message that the worker cannot finish with, since its key is locked, stays in its backlog.
	stop := r.run(each.handle(r.worker(), place))
	r.order("before")
	r.wantOnce(1)
	stop()
	r.retentionAge(time.Hour)
	tx, err := r.Pool.Begin(r.ctx())
	must(t, err)
	defer tx.Rollback(context.Background())
	_, err = tx.Exec(r.ctx(), `INSERT INTO semel.task_keys (id, last_seen, consumer, scope, key, hop, root, parent) VALUES ($1::uuid, now(), '', '', '', '', '', '')`,
		schema.TaskID("orders", semel.Identity{Key: "waiting"}).String())
	must(t, err)
	r.order("waiting", "after")
	r.run(each.handle(r.worker(retentionOf(400*time.Millisecond), leaseOf(time.Second)), place))
	r.waitCount(1, `SELECT count(*) FROM orders WHERE id = 'after'`)
	r.waitCount(0, retentionKeys, "before")
	// Each purge deletes this row, so its going shows that one has run since "after" expired.
	r.Exec(`INSERT INTO semel.journal_memos (id, consumer, scope, key, hop, name, value) VALUES (gen_random_uuid(), 'orders', '', 'marker', '', 'm', '1')`)
	r.waitCount(0, `SELECT count(*) FROM semel.journal_memos`)
	r.wantCount(1, retentionKeys, "after")

	must(t, tx.Rollback(r.ctx()))
	r.waitIdle()
	r.wantCount(3, `SELECT count(*) FROM orders`)
	r.waitCount(0, `SELECT count(*) FROM semel.task_keys`)
}

func TestRetentionKeepsAKeyWhoseDuplicateWaitsInTheStream(t *testing.T) {
	r := newRig(t)
	stop := r.run(each.handle(r.worker(), place))
	r.order("expired")
	r.wantOnce(1)
	r.retentionAge(2 * time.Hour)
	r.order("repeated")
	r.wantOnce(2)
	stop()

	// The workers stay away for two days, and the duplicate was stored 23 hours into the retention.
	r.retentionAge(48 * time.Hour)
	duplicateStored := time.Now().Add(-25 * time.Hour)
	db, err := pg.New(r.Pool, "")
	must(t, err)
	deleted, err := task.PurgeRound(r.ctx(), db, schema.Consumer{Name: "orders", Stream: "TASKS", Retention: 24 * time.Hour}, duplicateStored, 10)
	must(t, err)
	wantEqual(t, "purged", deleted, 1)
	r.wantCount(1, retentionKeys, "repeated")
}

func TestRetentionRestartsWithADuplicate(t *testing.T) {
	r := newRig(t)
	r.run(each.handle(r.worker(), place))
	r.order("seen again", "forgotten")
	r.wantOnce(2)
	r.retentionAge(23 * time.Hour)
	r.order("seen again")
	r.waitAcked()
	r.retentionAge(23 * time.Hour)
	wantEqual(t, "purged", r.retentionPurge("TASKS", 10), 1)
	r.wantCount(1, retentionKeys, "seen again")
}

func TestRetentionPurgesInBoundedBatchesAndOnlyByTheWorker(t *testing.T) {
	r := newRig(t)
	r.run(each.handle(r.worker(), place))
	r.order(orderIDs(5)...)
	r.wantOnce(5)
	r.retentionAge(48 * time.Hour)
	wantEqual(t, "purged by a program of the same name", r.retentionPurge("", 10), 0)
	for _, want := range []int{2, 2, 1, 0} {
		wantEqual(t, "purged", r.retentionPurge("TASKS", 2), want)
	}
}

func TestRetentionKeepsWhatAnUnresolvedTaskOrUnsentMessageNeeds(t *testing.T) {
	r, bank := newRig(t), new(longBank)
	r.StreamWith(jetstream.StreamConfig{Name: "REVIEWS", Subjects: []string{"reviews.>"}})
	r.run(r.longWorker(func(ctx context.Context, task *longTask) error {
		_, err := effect.Memo(ctx, "plan", func(context.Context) (int, error) { return 1, nil })
		switch err = errors.Join(err, longCalling(bank.blind(), "a")(ctx, task)); task.Key {
		case "dead":
			return semel.Permanent(errBroken)
		case "handed off":
			task.Handoff("review", "reviews.new", task.Data)
		case "unsent":
			task.Emit("lost", "no.stream", task.Data)
		}
		return err
	}))
	reviewer := r.worker(func(cfg *consumer.Config) { cfg.Name, cfg.Stream = "reviewer", "REVIEWS" })
	consumer.HandleLong(reviewer, "reviews.new", func(context.Context, *longTask) (int, error) { return 0, semel.Permanent(errBroken) })
	r.run(reviewer)
	r.order("done", "dead", "handed off", "unsent")
	r.waitCount(2, `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
	r.waitCount(3, `SELECT count(*) FROM orders`)
	r.waitCount(1, `SELECT count(*) FROM semel.relay_unsent`)
	r.retentionAge(48 * time.Hour)
	r.retentionPurge("TASKS", 10)
	for table, want := range map[string]string{
		"task_keys": "dead, handed off", "journal_effects": "dead, handed off, unsent", "journal_memos": "dead, handed off", "task_attempts": "dead",
	} {
		wantEqual(t, table, testenv.Value[string](r.Env, `SELECT string_agg(key, ', ' ORDER BY key) FROM semel.`+table+` WHERE consumer = 'orders'`), want)
	}
	r.longOperate(admin.Redrive, "dead")
	r.waitParked("dead", "dead")
	wantEqual(t, "charges", bank.charges.Load(), 4)
}
