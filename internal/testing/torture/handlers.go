package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

// The business tables have no unique constraint, so that a duplicate shows.
const businessTables = `
	CREATE TABLE orders (n integer NOT NULL, nonce bigint NOT NULL);
	CREATE TABLE postings (position bigserial, n integer NOT NULL, nonce bigint NOT NULL);
	CREATE TABLE trips (n integer NOT NULL, nonce bigint NOT NULL, charge bigint NOT NULL, cents bigint NOT NULL);
	CREATE TABLE notices (n integer NOT NULL, charge bigint NOT NULL, mail bigint NOT NULL)`

type consumerSpec struct {
	name, subjects string
	register       func(*consumer.Worker)
}

func consumers(providerURL string) []consumerSpec {
	a := newAgents(providerURL)
	return []consumerSpec{
		{"orders", "tasks.orders.*", func(w *consumer.Worker) {
			consumer.Handle(w, string(each), placeOne)
			consumer.Handle(w, string(group), placeOne, consumer.GroupCommit(200))
			consumer.HandleBatch(w, string(batch), placeMany, consumer.BatchSize(500))
		}},
		{orderedConsumer, orderedSubjects, registerOrdered},
		{"trips", string(long), func(w *consumer.Worker) { consumer.HandleLong(w, string(long), a.book) }},
		{claimsConsumer, "tasks.claims.*", handleClaims},
		{"notices", notifySubject, func(w *consumer.Worker) { consumer.HandleLong(w, notifySubject, a.notify) }},
	}
}

func (t task) failure(attempt int) error {
	switch {
	case t.Doomed:
		return semel.Permanent(errors.New("doomed by the plan"))
	case t.Stumbles && attempt == 1:
		return errors.New("stumbled by the plan")
	}
	return nil
}

func placeOne(ctx context.Context, tx pgx.Tx, t *consumer.Task[task]) (int, error) {
	e := event{t.Data.N, rand.Int64()}
	if _, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1, $2)`, e.N, e.Nonce); err != nil {
		return 0, err
	}
	t.Emit("done", eventSubject(e.N), e)
	return e.N, t.Data.failure(t.Attempt)
}

func placeMany(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[task]) ([]int, error) {
	numbers, nonces := make([]int, len(tasks)), make([]int64, len(tasks))
	var failure error
	for i, t := range tasks {
		numbers[i], nonces[i] = t.Data.N, rand.Int64()
		t.Emit("done", eventSubject(t.Data.N), event{numbers[i], nonces[i]})
		if failure == nil {
			failure = t.Data.failure(t.Attempt)
		}
	}
	if _, err := tx.Exec(ctx, `INSERT INTO orders SELECT * FROM unnest($1::int[], $2::bigint[])`, numbers, nonces); err != nil {
		return nil, err
	}
	return numbers, failure
}

// agents are two long handlers, the first of which hands its task to the second.
type agents struct {
	// charge is not deduplicated by the provider, and can be looked up. With
	// mail it is the other way round.
	charge, mail effect.Effect[request, int64]
}

func newAgents(providerURL string) *agents {
	c := newProviderClient(providerURL)
	return &agents{
		charge: effect.Effect[request, int64]{Name: "charge", Call: c.post("/charges"), Lookup: c.lookup, Timeout: callTimeout, Settle: settle},
		mail:   effect.Effect[request, int64]{Name: "mail", Call: c.post("/mails"), KeyWindow: time.Hour, Timeout: callTimeout, Settle: settle},
	}
}

func (a *agents) book(ctx context.Context, t *consumer.LongTask[task]) (int64, error) {
	// Like a model, this never gives the same answer twice.
	cents, err := effect.Memo(ctx, "plan", func(context.Context) (int64, error) { return rand.Int64N(1 << 40), nil })
	if err != nil {
		return 0, err
	}
	deposit := request{N: t.Data.N, Cents: cents}
	charge, err := a.charge.Do(ctx, "deposit", deposit)
	if err != nil {
		return 0, err
	}
	tx, err := t.Tx(ctx)
	if err != nil {
		return 0, err
	}
	e := event{t.Data.N, rand.Int64()}
	if _, err := tx.Exec(ctx, `INSERT INTO trips VALUES ($1, $2, $3, $4)`, e.N, e.Nonce, charge, cents); err != nil {
		return 0, err
	}
	t.Emit("done", eventSubject(e.N), e)
	t.Handoff("notify", notifySubject, deposit)
	return charge, t.Data.failure(t.Attempt)
}

func (a *agents) notify(ctx context.Context, t *consumer.LongTask[request]) (int64, error) {
	// The handoff kept the key, so this must replay the first agent's charge.
	charge, err := a.charge.Do(ctx, "deposit", t.Data)
	if err != nil {
		return 0, err
	}
	mail, err := a.mail.Do(ctx, "receipt", t.Data)
	if err != nil {
		return 0, err
	}
	tx, err := t.Tx(ctx)
	if err != nil {
		return 0, err
	}
	_, err = tx.Exec(ctx, `INSERT INTO notices VALUES ($1, $2, $3)`, t.Data.N, charge, mail)
	return mail, err
}
