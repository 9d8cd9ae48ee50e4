package main

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/programs"
	"github.com/semel/semel/outbox"
	"github.com/semel/semel/sqltx"
)

// promptly is all that bounds a handler's own statement on a connection that has gone
// silent. The default of a minute is longer than the checker allows for recovery.
var promptly = consumer.Timeout(10 * time.Second)

// handlers are those that use the provider. The long one that books hands its
// task to the one that notifies.
type handlers struct {
	provider     providerClient
	charge, mail effect.Effect[request, int64]
}

func newHandlers(c providerClient) *handlers {
	return &handlers{
		provider: c,
		charge:   c.payment("charge", charges, refunds),
		mail:     effect.Effect[request, int64]{Name: "mail", Call: c.post(mails), KeyWindow: time.Hour, Timeout: callTimeout, Settle: settle},
	}
}

// consumers take the numbered tasks that have no ordering key.
func (h *handlers) consumers() []consumerSpec {
	return []consumerSpec{
		{name: "orders", register: func(w *consumer.Worker) {
			consumer.Handle(w, string(each), h.placeOne, promptly)
			consumer.Handle(w, string(group), h.placeOne, consumer.GroupCommit(200), promptly)
			consumer.HandlePipelined(w, string(pipelined), placePipelined, promptly)
			consumer.HandleBatch(w, string(batch), placeMany, promptly)
			consumer.Handle(w, string(viaSQL), placeViaSQL, promptly)
			consumer.HandleLong(w, notifySubject, h.notify)
		}},
		{
			name: "trips",
			register: func(w *consumer.Worker) {
				consumer.HandleLong(w, string(long), h.book)
				consumer.HandleLong(w, string(agent), h.provider.runAgent)
				consumer.Handle(w, programs.ChildSubject, runChild, promptly)
			},
			configure: func(cfg *consumer.Config) { cfg.Effects = []effect.Declared{h.charge} },
		},
	}
}

// snooze returns nil once the task may go on. The provider keeps the count, since
// a snooze leaves a handler nothing to count by.
func (h *handlers) snooze(ctx context.Context, t task) error {
	if t.Twist != snoozes {
		return nil
	}
	visits, err := h.provider.visit(ctx, snoozeVisits, t.N)
	if err == nil && visits <= snoozeCount {
		return semel.Snooze(snoozeTime)
	}
	return err
}

const insertOrder = `INSERT INTO orders (n, nonce, attempt) VALUES ($1, $2, $3)`

func (h *handlers) placeOne(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (int, error) {
	e := event{N: t.Data.N, Nonce: rand.Int64()}
	if _, err := tx.Exec(ctx, insertOrder, e.N, e.Nonce, t.Attempt); err != nil {
		return 0, err
	}
	var options []outbox.Option
	if t.Data.Twist == delays {
		if err := tx.QueryRow(ctx, `SELECT now() + $1::interval`, eventDelay).Scan(&e.Due); err != nil {
			return 0, err
		}
		options = append(options, outbox.Delay(eventDelay))
	}
	t.Emit("done", eventSubject(e.N), e, options...)
	if err := h.snooze(ctx, t.Data); err != nil {
		return 0, err
	}
	return e.N, t.Data.failure(t.Attempt)
}

// placeViaSQL writes through database/sql. Every other task begins and commits by itself, as an ORM does.
func placeViaSQL(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (n int, err error) {
	e := event{N: t.Data.N, Nonce: rand.Int64()}
	var own *sql.Tx
	if e.N%2 == 0 {
		own = sqltx.Tx(tx)
	} else if own, err = sqltx.DB(tx).BeginTx(ctx, nil); err != nil {
		return 0, err
	}
	if _, err := own.ExecContext(ctx, insertOrder, e.N, e.Nonce, t.Attempt); err != nil {
		return 0, err
	}
	if err := own.Commit(); err != nil {
		return 0, err
	}
	t.Emit("done", eventSubject(e.N), e)
	return e.N, t.Data.failure(t.Attempt)
}

func placePipelined(_ context.Context, writes *consumer.Writes, t *consumer.Task[task]) (int, error) {
	e := event{N: t.Data.N, Nonce: rand.Int64()}
	writes.Exec(insertOrder, e.N, e.Nonce, t.Attempt)
	t.Emit("done", eventSubject(e.N), e)
	return e.N, failPipelined(writes, t)
}

// failPipelined has every other task that stumbles do so in Postgres, in the middle of its round trip.
func failPipelined(writes *consumer.Writes, t *consumer.Task[task]) error {
	err := t.Data.failure(t.Attempt)
	if err == nil || t.Data.Twist != stumbles || t.Data.N%2 == 0 {
		return err
	}
	writes.Exec(`SELECT 1/0`)
	return nil
}

func placeMany(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[task]) ([]int, error) {
	numbers, nonces, attempts := make([]int, len(tasks)), make([]int64, len(tasks)), make([]int, len(tasks))
	var failure error
	for i, t := range tasks {
		numbers[i], nonces[i], attempts[i] = t.Data.N, rand.Int64(), t.Attempt
		t.Emit("done", eventSubject(t.Data.N), event{N: numbers[i], Nonce: nonces[i]})
		if failure == nil {
			failure = t.Data.failure(t.Attempt)
		}
	}
	_, err := tx.Exec(ctx, `INSERT INTO orders (n, nonce, attempt) SELECT * FROM unnest($1::int[], $2::bigint[], $3::int[])`, numbers, nonces, attempts)
	if err != nil {
		return nil, err
	}
	return numbers, failure
}

func (h *handlers) book(ctx context.Context, t *consumer.LongTask[task]) (int64, error) {
	// Like a model, this never gives the same answer twice.
	cents, err := effect.Memo(ctx, "plan", func(context.Context) (int64, error) { return rand.Int64N(1 << 40), nil })
	if err != nil {
		return 0, err
	}
	deposit := request{N: t.Data.N, Cents: cents}
	charge, err := h.charge.Do(ctx, "deposit", deposit)
	if err == nil && t.Data.Twist == abandons {
		_, err = h.charge.Do(ctx, "balance", deposit)
	}
	if err == nil && t.Data.Twist == abandons {
		return 0, semel.Abandon(errors.New("abandoned by the plan"))
	}
	if err != nil {
		return 0, err
	}
	if err := h.snooze(ctx, t.Data); err != nil {
		return 0, err
	}
	tx, err := t.Tx(ctx)
	if err != nil {
		return 0, err
	}
	e := event{N: t.Data.N, Nonce: rand.Int64()}
	_, err = tx.Exec(ctx, `INSERT INTO trips (n, nonce, attempt, charge, cents) VALUES ($1, $2, $3, $4, $5)`, e.N, e.Nonce, t.Attempt, charge, cents)
	if err != nil {
		return 0, err
	}
	t.Emit("done", eventSubject(e.N), e)
	t.Handoff("notify", notifySubject, deposit)
	return charge, t.Data.failure(t.Attempt)
}

func (h *handlers) notify(ctx context.Context, t *consumer.LongTask[request]) (int64, error) {
	// The handoff kept the key, so this must replay the first handler's charge.
	charge, err := h.charge.Do(ctx, "deposit", t.Data)
	if err != nil {
		return 0, err
	}
	mail, err := h.mail.Do(ctx, "receipt", t.Data)
	if err != nil {
		return 0, err
	}
	tx, err := t.Tx(ctx)
	if err != nil {
		return 0, err
	}
	_, err = tx.Exec(ctx, `INSERT INTO notices (n, charge, mail) VALUES ($1, $2, $3)`, t.Data.N, charge, mail)
	return mail, err
}
