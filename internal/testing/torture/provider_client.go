package main

import (
	"context"
	"strconv"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/demo/provider"
)

const callTimeout, settle = time.Second, time.Second

// service is a path of the provider. Each has its own log.
type service string

// The provider deduplicates mails. Calls to the other services can be looked up.
const (
	charges service = "charges"
	refunds service = "refunds"
	mails   service = "mails"
)

// snoozeVisits is where a task asks whether it may go on. A visit changes nothing
// at the provider, which only notes it.
const snoozeVisits service = "visits/snooze"

// request is what a call asks for. A refund has its charge's id in Cents.
type request struct {
	N     int   `json:"n"`
	Cents int64 `json:"cents"`
}

func (r request) order() provider.Order {
	return provider.Order{Customer: strconv.Itoa(r.N), Cents: r.Cents}
}

type providerClient struct{ provider.Client }

func newProviderClient(url string) providerClient { return providerClient{provider.Client(url)} }

// payment is an effect that the provider does not deduplicate, and that is undone by a refund.
func (c providerClient) payment(name string, to, refundTo service) effect.Effect[request, int64] {
	return effect.Effect[request, int64]{
		Name: name, Call: c.post(to), Timeout: callTimeout, Settle: settle,
		Lookup: func(ctx context.Context, reference string, _ request) (int64, effect.Status, error) {
			found, status, err := c.LookUp(ctx, string(to), reference)
			return found.ID, status, err
		},
		Undo: func(ctx context.Context, reference string, in request, id int64) error {
			_, err := c.post(refundTo)(ctx, reference, request{in.N, id})
			return err
		},
		UndoLookup: func(ctx context.Context, reference string, _ request, _ int64) (effect.Status, error) {
			_, status, err := c.LookUp(ctx, string(refundTo), reference)
			return status, err
		},
	}
}

func (c providerClient) post(to service) func(context.Context, string, request) (int64, error) {
	return func(ctx context.Context, reference string, in request) (int64, error) {
		paid, err := c.Pay(ctx, string(to), reference, in.order())
		return paid.ID, err
	}
}

// visit returns how many visits there have been for n, with this one.
func (c providerClient) visit(ctx context.Context, to service, n int) (int64, error) {
	visited, err := c.Pay(ctx, string(to), "", request{N: n}.order())
	return int64(visited.Nth), semel.Definite(err)
}
