// Package striperefund shows an effect on stripe-go: a refund that is made once,
// whatever is lost on the way.
package striperefund

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/stripe/stripe-go/v85"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe/httpkey"
	"github.com/semel/semel/effect"
)

// Request is what to refund.
type Request struct {
	PaymentIntent string `json:"payment_intent"`
	Cents         int64  `json:"cents"`
}

// Receipt is the part of Stripe's answer that the task needs. The SDK's own type is
// not stored: its shape changes with the SDK, while a parked task outlives deploys.
type Receipt struct {
	ID string `json:"id"`
}

// referenceKey is the metadata by which a lookup finds a refund.
const referenceKey = "semel_reference"

// NewClient returns a client that sends each request once. With the SDK's retries on,
// Call would see only the last answer, and could take a 429 for "nothing was done"
// after an earlier request had timed out. Semel does the retrying instead.
func NewClient(secretKey, url string) *stripe.Client {
	return stripe.NewClient(secretKey, stripe.WithBackends(stripe.NewBackendsWithConfig(&stripe.BackendConfig{
		URL:               stripe.String(url), // stripe.APIURL in production
		MaxNetworkRetries: stripe.Int64(0),
		LeveledLogger:     &stripe.LeveledLogger{Level: stripe.LevelNull},
		// httpkey.Transport stops the resending that net/http does by itself, and marks
		// as definite a request that never left.
		HTTPClient: &http.Client{Transport: &httpkey.Transport{}},
	})))
}

// Effect returns the refund. Its reference is Stripe's idempotency key.
func Effect(client *stripe.Client) effect.Effect[Request, Receipt] {
	return effect.Effect[Request, Receipt]{
		Name:      "stripe-refund",
		KeyWindow: 24 * time.Hour, // Stripe keeps a key for at least this long.
		Call: func(ctx context.Context, reference string, in Request) (Receipt, error) {
			params := &stripe.RefundCreateParams{PaymentIntent: &in.PaymentIntent, Amount: &in.Cents}
			params.SetIdempotencyKey(reference) // Otherwise the SDK makes a new one for each call.
			params.AddMetadata(referenceKey, reference)
			refund, err := client.V1Refunds.Create(ctx, params)
			if err != nil {
				return Receipt{}, classify(err)
			}
			return Receipt{ID: refund.ID}, nil
		},
		Lookup: func(ctx context.Context, reference string, in Request) (Receipt, effect.Status, error) {
			refunds := client.V1Refunds.List(ctx, &stripe.RefundListParams{PaymentIntent: &in.PaymentIntent})
			for refund, err := range refunds.All(ctx) {
				if err != nil {
					return Receipt{}, effect.Unknown, err
				}
				if refund.Metadata[referenceKey] == reference {
					return Receipt{ID: refund.ID}, effect.Done, nil
				}
			}
			return Receipt{}, effect.Absent, nil
		},
	}
}

// classify marks only the answers which say that no refund was made. A 5xx, a 409 and
// an error about the key itself stay unknown: a request with this key may have run.
func classify(err error) error {
	answer, ok := errors.AsType[*stripe.Error](err)
	if !ok || answer.Type == stripe.ErrorTypeIdempotency {
		return err
	}
	switch answer.HTTPStatusCode {
	case http.StatusTooManyRequests, http.StatusUnauthorized:
		return semel.Definite(err)
	case http.StatusBadRequest, http.StatusPaymentRequired, http.StatusForbidden, http.StatusNotFound:
		return semel.Permanent(err)
	}
	return err
}
