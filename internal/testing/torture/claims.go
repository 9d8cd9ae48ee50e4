package main

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	waits "github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/pace"
	"github.com/semel/semel/internal/testing/meddle"
)

// A claim is a task that waits: for two children, and then for an approval, which
// may not come in time. Meanwhile it is signalled and cancelled from outside.

const (
	claimSubject, reviewSubject = "tasks.claims.settle", "tasks.claims.review"
	claimsConsumer              = "claims"
	askedSubject                = "events.asked"
	approvalTimeout             = 3 * time.Second
	// maxOpenClaims bounds the claims that are being played at once.
	maxOpenClaims = 200

	claimTables = `
		CREATE TABLE claims (n integer NOT NULL, outcome text NOT NULL, reviews bigint[] NOT NULL);
		CREATE TABLE reviews (n integer NOT NULL, name text NOT NULL, nonce bigint NOT NULL);` + meddle.Table
)

// reviewers are the names of a claim's children, in alphabetical order.
var reviewers = []string{"amount", "policy"}

type review struct {
	N    int    `json:"n"`
	Name string `json:"name"`
}

func claimKey(n int) string { return "claim-" + strconv.Itoa(n) }

// claimsIn is how many claims come with these tasks: one for every fourth long one.
func (w workload) claimsIn(from, to int) (claims int) {
	for n := from; n < to; n++ {
		if n%4 == 0 && w.mode(n) == long {
			claims++
		}
	}
	return claims
}

func handleClaims(w *consumer.Worker) {
	consumer.HandleLong(w, claimSubject, settleClaim)
	consumer.Handle(w, reviewSubject, func(ctx context.Context, tx pgx.Tx, t *consumer.Task[review]) (int64, error) {
		// The nonce ties the parent's copy of the result to the run that committed.
		nonce := rand.Int64()
		_, err := tx.Exec(ctx, `INSERT INTO reviews VALUES ($1, $2, $3)`, t.Data.N, t.Data.Name, nonce)
		return nonce, err
	})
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
	verdict, err := waits.Signal[meddle.Verdict](ctx, meddle.SignalName, approvalTimeout)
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
	tx, err := t.Tx(ctx)
	if err != nil {
		return "", err
	}
	_, err = tx.Exec(ctx, `INSERT INTO claims VALUES ($1, $2, $3)`, t.Data.N, outcome, nonces)
	return outcome, err
}

func recordCancelledClaim(ctx context.Context, tx pgx.Tx, ended consumer.EndedTask) error {
	if ended.Message.Subject != claimSubject || ended.Outcome != string(meddle.Cancelled) {
		return nil
	}
	var t task
	if err := json.Unmarshal(ended.Message.Payload, &t); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, `INSERT INTO claims VALUES ($1, $2, '{}')`, t.N, ended.Outcome)
	return err
}

// playClaims keeps pace with the feed until struck is closed. It returns the number
// of claims, once the plan of each has been carried out.
func (r *rig) playClaims(ctx context.Context, struck <-chan struct{}) (claims int, err error) {
	playing, ctx := errgroup.WithContext(ctx)
	playing.SetLimit(maxOpenClaims)
	for followed := 0; pace.Sleep(ctx, 20*time.Millisecond); {
		select {
		case <-struck:
			return claims, playing.Wait()
		default:
		}
		sent := int(r.feed.sent.Load())
		for range r.feed.work.claimsIn(followed, sent) {
			n := claims
			playing.Go(func() error { return r.playClaim(ctx, n) })
			claims++
		}
		followed = sent
	}
	return claims, errors.Join(playing.Wait(), ctx.Err())
}

func (r *rig) playClaim(ctx context.Context, n int) error {
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	return meddle.NthPlan(n).Play(ctx, r.pool, claimKey(n), func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, electionWait)
		defer cancel()
		return consumer.Submit(ctx, r.js, claimSubject, claimKey(n), task{N: n})
	})
}
