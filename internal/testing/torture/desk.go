package main

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
)

// deskConsumer serves the scenarios whose callers wait for an answer. Its pool is
// also that of the worker's HTTP service and MCP gateway.
func deskConsumer(s workerSettings, provider providerClient) consumerSpec {
	return consumerSpec{
		name:      "desk",
		configure: func(cfg *consumer.Config) { cfg.Retention = time.Hour },
		register: func(w *consumer.Worker) {
			consumer.HandleLong(w, quoteSubject, giveQuote)
			consumer.HandleLong(w, profileSubject, saveProfile)
			consumer.HandleLong(w, payoutSubject, payOut(provider))
			registerCoupons(w)
			registerLimited(w, provider)
		},
		beside: func(ctx context.Context, cfg consumer.Config) error {
			serving, ctx := errgroup.WithContext(ctx)
			serving.Go(func() error { return serveSignups(ctx, s, cfg) })
			serving.Go(func() error { return serveGateway(ctx, s, cfg) })
			serving.Go(func() error { return serveProxy(ctx, s, cfg) })
			return serving.Wait()
		},
	}
}
