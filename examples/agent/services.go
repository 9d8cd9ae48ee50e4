package main

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/effect"
)

// These tables stand in for a payment service and a mail service. As with the
// real ones, a write is final at once, and nothing deduplicates it.
const serviceTables = `
CREATE TABLE IF NOT EXISTS refunds (
	id text NOT NULL DEFAULT 're_' || gen_random_uuid(), reference text NOT NULL, order_id text NOT NULL, cents bigint NOT NULL, reason text NOT NULL);
CREATE TABLE IF NOT EXISTS emails (recipient text NOT NULL, order_id text NOT NULL, body text NOT NULL);`

// Refund is what the payment service is asked for.
type Refund struct {
	Order  string `json:"order"`
	Cents  int64  `json:"cents"`
	Reason string `json:"reason"`
}

// Email is what the mail service is asked for.
type Email struct {
	To    string `json:"to"`
	Order string `json:"order"`
	Body  string `json:"body"`
}

type services struct {
	refund effect.Effect[Refund, string]
	email  effect.Effect[Email, struct{}]
}

func newServices(pool *pgxpool.Pool) *services {
	return &services{
		refund: effect.Effect[Refund, string]{
			Name: "refund",
			Call: func(ctx context.Context, reference string, r Refund) (id string, err error) {
				err = pool.QueryRow(ctx, `INSERT INTO refunds (reference, order_id, cents, reason) VALUES ($1, $2, $3, $4) RETURNING id`,
					reference, r.Order, r.Cents, r.Reason).Scan(&id)
				return id, err
			},
			Lookup: func(ctx context.Context, reference string, _ Refund) (id string, _ effect.Status, err error) {
				err = pool.QueryRow(ctx, `SELECT id FROM refunds WHERE reference = $1`, reference).Scan(&id)
				if errors.Is(err, pgx.ErrNoRows) {
					return "", effect.Absent, nil
				}
				return id, effect.Done, err
			},
			// The reason is the model's wording, and no part of the intent.
			Fields: []string{"order", "cents"},
			LookAlike: &effect.LookAlike[Refund]{
				Exact: func(r Refund) []string { return []string{r.Order} },
				// Within 1%: a model may round an amount.
				Close:  func(a, b Refund) bool { return max(a.Cents-b.Cents, b.Cents-a.Cents) <= a.Cents/100 },
				Window: 24 * time.Hour,
			},
		},
		// A mail service cannot be asked what it sent, so an unknown outcome is
		// held for a person.
		email: effect.Effect[Email, struct{}]{
			Name: "email",
			Call: func(ctx context.Context, _ string, e Email) (struct{}, error) {
				_, err := pool.Exec(ctx, `INSERT INTO emails VALUES ($1, $2, $3)`, e.To, e.Order, e.Body)
				return struct{}{}, err
			},
			Fields: []string{"to", "order"},
		},
	}
}
