package main

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/outbox"
)

// These modes share a consumer with ordering keys. Their events keep that order.
const (
	orderedEach      mode = "tasks.accounts.each"
	orderedGroup     mode = "tasks.accounts.group"
	orderedPipelined mode = "tasks.accounts.pipelined"
	orderedLong      mode = "tasks.accounts.long"

	orderedSubjects, postedSubject = "tasks.accounts.*", "events.posted"
)

// account is a task's ordering key. Neighbours share it, so that one which stumbles
// has others right behind it.
func account(n int) string { return strconv.Itoa(n / 5 % 13) }

func orderedConsumer() consumerSpec {
	return consumerSpec{
		name: "accounts",
		configure: func(cfg *consumer.Config) {
			cfg.PassDead = true
			cfg.Priority = func(m consumer.Message) int { return int(m.Sequence % 3) } // It must reorder no account.
			cfg.OrderingKey = func(m consumer.Message) (string, error) {
				var t task
				err := json.Unmarshal(m.Payload, &t)
				return account(t.N), err
			}
		},
		register: func(w *consumer.Worker) {
			consumer.Handle(w, string(orderedEach), post, promptly)
			consumer.Handle(w, string(orderedGroup), post, consumer.GroupCommit(200), promptly)
			consumer.HandlePipelined(w, string(orderedPipelined), postPipelined, promptly)
			consumer.HandleLong(w, string(orderedLong), func(ctx context.Context, t *consumer.LongTask[task]) (int, error) {
				tx, err := t.Tx(ctx)
				if err != nil {
					return 0, err
				}
				return post(ctx, tx, &t.Task)
			})
		},
	}
}

func post(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (int, error) {
	e := event{N: t.Data.N, Nonce: rand.Int64()}
	if _, err := tx.Exec(ctx, `INSERT INTO postings (n, nonce, attempt) VALUES ($1, $2, $3)`, e.N, e.Nonce, t.Attempt); err != nil {
		return 0, err
	}
	t.Emit("posted", postedSubject, e, outbox.OrderingKey(account(e.N)))
	return e.N, t.Data.failure(t.Attempt)
}

func postPipelined(_ context.Context, writes *consumer.Writes, t *consumer.Task[task]) (int, error) {
	e := event{N: t.Data.N, Nonce: rand.Int64()}
	writes.Exec(`INSERT INTO postings (n, nonce, attempt) VALUES ($1, $2, $3)`, e.N, e.Nonce, t.Attempt)
	t.Emit("posted", postedSubject, e, outbox.OrderingKey(account(e.N)))
	return e.N, failPipelined(writes, t)
}

// sequences is the order in which the ordered tasks were sent, and in which they committed.
type sequences struct {
	// sent is read from the stream, since a producer that sends again may store its
	// tasks in another order than it meant to.
	sent   []arrival
	posted []int
}

func (r *rig) gatherOrder(ctx context.Context, into *sequences) error {
	err := r.read(ctx, tasksStream, orderedSubjects, func(m message) { into.sent = append(into.sent, arrival{m.N, m.stored}) })
	if err != nil {
		return err
	}
	rows, _ := r.pool.Query(ctx, `SELECT n FROM postings ORDER BY position`)
	into.posted, err = pgx.CollectRows(rows, pgx.RowTo[int])
	return err
}

// firstCopies lists the tasks by their first copies in a stream. It leaves out those that were
// stored during a loss, since the stream no longer shows in what order it first had them.
func firstCopies(stream []arrival, losses []span) (tasks []int) {
	known := map[int]bool{}
	for _, a := range stream {
		if !known[a.n] && !slices.ContainsFunc(losses, func(loss span) bool { return loss.has(a.stored) }) {
			tasks = append(tasks, a.n)
		}
		known[a.n] = true
	}
	return tasks
}

// checkOrder requires that each account's rows follow their tasks, and its events the rows.
func (v *verdict) checkOrder(seen *evidence) {
	sent, events := firstCopies(seen.order.sent, seen.losses), firstCopies(seen.arrivals[postedSubject], seen.losses)
	v.saw("Rows whose order was checked", compareOrder(sent, seen.order.posted, func(n, by int) {
		v.violated(g7, "task", n, "it was stored before task %d, and ran after it", by)
	}))
	v.saw("Outgoing messages whose order was checked", compareOrder(seen.order.posted, events, func(n, by int) {
		v.violated(g7, "task", n, "it committed before task %d, and its event was stored after that one's", by)
	}))
}

// compareOrder reports the tasks that another of their account has overtaken between
// two lists. It returns how many tasks both lists have.
func compareOrder(before, after []int, overtaken func(n, by int)) (compared int) {
	place := map[int]int{}
	for i, n := range slices.Backward(before) {
		place[n] = i
	}
	type passage struct{ n, place int }
	latest := map[string]passage{}
	for _, n := range after {
		at, inBoth := place[n]
		if !inBoth {
			continue
		}
		delete(place, n) // A second copy breaks another promise.
		if previous := latest[account(n)]; at < previous.place {
			overtaken(n, previous.n)
		}
		latest[account(n)] = passage{n, at}
		compared++
	}
	return compared
}
