package main

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/consumer"
)

const (
	orderedConsumer, orderedSubjects = "accounts", "tasks.accounts.*"
	// A task's ordering key is its number modulo accounts.
	accounts = 13
)

func orderingKey(m consumer.Message) (string, error) {
	var t task
	err := json.Unmarshal(m.Payload, &t)
	return strconv.Itoa(t.N % accounts), err
}

func registerOrdered(w *consumer.Worker) {
	consumer.Handle(w, string(orderedEach), post)
	consumer.Handle(w, string(orderedGroup), post, consumer.GroupCommit(200))
	consumer.HandleLong(w, string(orderedLong), func(ctx context.Context, t *consumer.LongTask[task]) (int, error) {
		tx, err := t.Tx(ctx)
		if err != nil {
			return 0, err
		}
		return post(ctx, tx, &t.Task)
	})
}

func post(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (int, error) {
	e := event{t.Data.N, rand.Int64()}
	if _, err := tx.Exec(ctx, `INSERT INTO postings (n, nonce) VALUES ($1, $2)`, e.N, e.Nonce); err != nil {
		return 0, err
	}
	t.Emit("done", eventSubject(e.N), e)
	return e.N, t.Data.failure(t.Attempt)
}

// gatherOrder reads the stream for what was sent, since a producer that sends again
// may store its tasks in another order than it meant to.
func (r *rig) gatherOrder(ctx context.Context) (sent, posted []int, err error) {
	messages, err := r.read(ctx, tasksStream, orderedSubjects, nil)
	if err != nil {
		return nil, nil, err
	}
	for _, m := range messages {
		sent = append(sent, m.N)
	}
	rows, _ := r.pool.Query(ctx, `SELECT n FROM postings ORDER BY position`)
	posted, err = pgx.CollectRows(rows, pgx.RowTo[int])
	return sent, posted, err
}

// checkOrder requires that each account's rows follow the first copies of their tasks.
func (v *verdict) checkOrder(sent, posted []int) {
	place := map[int]int{}
	for i, n := range sent {
		if _, known := place[n]; !known {
			place[n] = i
		}
	}
	latest := map[int]int{}
	for _, n := range posted {
		before, follows := latest[n%accounts]
		if follows && place[n] < place[before] {
			v.violated(n, "it was stored before task %d, and ran after it", before)
		}
		latest[n%accounts] = n
	}
	v.ordered = len(posted)
}
