package consumer_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

// In these tests an order's id, which is also its key, is an account and a number, as in "a-3".

const long mode = "long"

// byAccount makes the account the ordering key.
func byAccount(cfg *consumer.Config) {
	cfg.OrderingKey = func(m consumer.Message) (string, error) {
		account, _, _ := strings.Cut(m.Get("Idempotency-Key"), "-")
		return account, nil
	}
}

func passingDead(cfg *consumer.Config) { cfg.PassDead = true }

func newOrderedRig(t *testing.T) *rig { return newRig(t).numberingRows() }

// numberingRows numbers the rows of orders as they are written.
func (r *rig) numberingRows() *rig {
	r.Exec(`ALTER TABLE orders ADD position bigint GENERATED ALWAYS AS IDENTITY`)
	return r
}

// inOrderedModes runs test in the given modes, or in all of them.
func inOrderedModes(t *testing.T, test func(*testing.T, *rig, mode), only ...mode) {
	t.Parallel()
	if len(only) == 0 {
		only = []mode{each, group, batch, pipelined, long}
	}
	for _, m := range only {
		t.Run(string(m), func(t *testing.T) { test(t, newOrderedRig(t), m) })
	}
}

// orderCheck is what a task does before it places its order.
type orderCheck = func(context.Context, *orderTask) error

func anything(context.Context, *orderTask) error { return nil }

// placing gives w a handler that calls before, and then places the order.
func (m mode) placing(w *consumer.Worker, before orderCheck, options ...consumer.Option) *consumer.Worker {
	if m != long {
		return m.handle(w, func(ctx context.Context, tx pgx.Tx, task *orderTask) error {
			if err := before(ctx, task); err != nil {
				return err
			}
			return place(ctx, tx, task)
		}, options...)
	}
	consumer.HandleLong(w, placeOrder, func(ctx context.Context, task *consumer.LongTask[order]) (receipt, error) {
		if err := before(ctx, &task.Task); err != nil {
			return receipt{}, err
		}
		tx, err := task.Tx(ctx)
		if err != nil {
			return receipt{}, err
		}
		return receipt{ID: task.Data.ID}, place(ctx, tx, &task.Task)
	}, options...)
	return w
}

// numbered is the ids of an account from one number up to, and without, another.
func numbered(account string, from, to int) (ids []string) {
	for n := from; n < to; n++ {
		ids = append(ids, account+"-"+strconv.Itoa(n))
	}
	return ids
}

// placed lists an account's numbers in the order of their rows.
func (r *rig) placed(account string) string {
	r.t.Helper()
	return testenv.Value[string](r.Env, `SELECT coalesce(string_agg(split_part(id, '-', 2), ' ' ORDER BY position), '')
		FROM orders WHERE split_part(id, '-', 1) = $1`, account)
}

// waitPlaced waits until an account has as many rows as want lists, and compares them.
func (r *rig) waitPlaced(account, want string) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprintf("account %s has placed %s", account, want), func() bool {
		return len(strings.Fields(r.placed(account))) >= len(strings.Fields(want))
	})
	wantEqual(r.t, "the orders of account "+account, r.placed(account), want)
}

// upTo is "0 1 2" for 3.
func upTo(n int) string {
	return strings.ReplaceAll(strings.Join(numbered("", 0, n), " "), "-", "")
}

func (r *rig) waitQueueEmpty() {
	r.t.Helper()
	r.waitAcked()
	r.waitCount(0, `SELECT (SELECT count(*) FROM semel.queued_intake) + (SELECT count(*) FROM semel.task_pending WHERE state = 'queued' OR behind OR track IS NOT NULL)`)
}

// waitBlocked waits until all is placed, and an account is held up with this many entries.
func (r *rig) waitBlocked(account string, entries int) {
	r.t.Helper()
	r.waitCount(entries, `SELECT count(*) FROM semel.task_pending WHERE track IN (
		SELECT track FROM semel.task_pending WHERE ordering_key = $1 AND NOT behind AND state NOT IN ('queued', 'running'))`, account)
}
