package main

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

// deskConsumer serves the scenarios that need no consumer of their own, since each costs its polls
// in every worker. Its pool is also that of the worker's HTTP service, proxy and MCP gateway.
func deskConsumer(s workerSettings, provider providerClient) consumerSpec {
	advance := provider.payment("advance", advances, advanceRefunds)
	return consumerSpec{
		name: "desk",
		configure: func(cfg *consumer.Config) {
			cfg.Retention = time.Hour // A signal may be sent long before its task, and long after it.
			cfg.Effects, cfg.OnEnd = []effect.Declared{advance}, recordEnding
		},
		register: func(w *consumer.Worker) {
			registerClaims(w, advance)
			consumer.HandleLong(w, reminderSubject, remind)
			consumer.HandleLong(w, storySubject, tellStory)
			consumer.Handle(w, alarmSubject, ringAlarm)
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
