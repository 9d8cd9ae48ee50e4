package main

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	waits "github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/meddle"
)

// A claim is a task that pays an advance, and then waits: for two children, and for an
// approval, which may not come in time. Meanwhile it is signalled and cancelled from
// outside. A hook records its ending.
var claims = &scenario{
	// Faults wait for the steps of a wait too, so a top-up brings a claim.
	name: "claims", perShare: 1, perTopUp: 1,
	tables: `
		CREATE TABLE claims (n integer NOT NULL, outcome text NOT NULL, reviews bigint[] NOT NULL);
		CREATE TABLE reviews (n integer NOT NULL, name text NOT NULL, nonce bigint NOT NULL);
		CREATE TABLE endings (n integer NOT NULL, outcome text NOT NULL);` + meddle.Table,
	newPlayer: func(r *rig) player { return claimant{r} },
}

const (
	claimSubject, reviewSubject = "tasks.desk.settle", "tasks.desk.review"
	askedSubject                = "events.asked"
	approvalTimeout             = 3 * time.Second

	advances, advanceRefunds service = "advances", "advances/refunds"
)

// reviewers are the names of a claim's children, in alphabetical order.
var reviewers = []string{"amount", "policy"}

type review struct {
	N    int    `json:"n"`
	Name string `json:"name"`
}

func claimKey(n int) string { return "claim-" + strconv.Itoa(n) }

func registerClaims(w *consumer.Worker, advance effect.Effect[request, int64]) {
	consumer.HandleLong(w, claimSubject, func(ctx context.Context, t *consumer.LongTask[task]) (meddle.Outcome, error) {
		if _, err := advance.Do(ctx, "advance", request{N: t.Data.N}); err != nil {
			return "", err
		}
		return settleClaim(ctx, t)
	})
	consumer.Handle(w, reviewSubject, reviewClaim)
}

func reviewClaim(ctx context.Context, tx pgx.Tx, t *consumer.Task[review]) (int64, error) {
	// The nonce ties the parent's copy of the result to the run that committed.
	nonce := rand.Int64()
	_, err := tx.Exec(ctx, `INSERT INTO reviews VALUES ($1, $2, $3)`, t.Data.N, t.Data.Name, nonce)
	return nonce, err
}

func settleClaim(ctx context.Context, t *consumer.LongTask[task]) (meddle.Outcome, error) {
	var children []*waits.Child[int64]
	for _, name := range reviewers {
		children = append(children, waits.Start[int64](ctx, name, reviewSubject, review{t.Data.N, name}))
	}
	nonces, err := waits.All(ctx, children...)
	if err != nil {
		return "", err
	}
	if err := waits.Emit(ctx, "ask", askedSubject, event{N: t.Data.N}); err != nil {
		return "", err
	}
	outcome := meddle.Denied
	timeout := approvalTimeout
	if meddle.NthPlan(t.Data.N).Cancel == meddle.InWait {
		timeout = 0 // So that even on a slow machine some cancels find an advance to undo.
	}
	verdict, err := waits.Signal[meddle.Verdict](ctx, meddle.SignalName, timeout)
	switch {
	case errors.Is(err, waits.ErrTimeout):
		outcome = meddle.Expired
	case err != nil:
		return "", err
	case verdict.Approved:
		outcome = meddle.Approved
	}
	// So the wait above is replayed, after a late signal has had time to come.
	if err := waits.Sleep(ctx, "cool-off", 100*time.Millisecond); err != nil {
		return "", err
	}
	return outcome, insert(ctx, t, `INSERT INTO claims VALUES ($1, $2, $3)`, t.Data.N, outcome, nonces)
}

func recordEnding(ctx context.Context, tx pgx.Tx, ended consumer.EndedTask) error {
	if ended.Message.Subject != claimSubject {
		return nil
	}
	var t task
	if err := json.Unmarshal(ended.Message.Payload, &t); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, `INSERT INTO endings VALUES ($1, $2)`, t.N, ended.Outcome)
	return err
}

type claimant struct{ *rig }

func (c claimant) play(ctx context.Context, n int) error {
	return meddle.NthPlan(n).Play(ctx, c.pool, claimKey(n), func(ctx context.Context) error {
		return c.send(ctx, letter{subject: claimSubject, key: claimKey(n), n: n})
	})
}
