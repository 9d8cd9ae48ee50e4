package broker_test

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestWorkerWarnsOfTasksThatAnInterestStreamMayHaveDropped(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Retention: jetstream.InterestPolicy})
	start := func(durable, warnsOf string, handled ...string) {
		t.Helper()
		var log strings.Builder
		feed, err := broker.NewFeed(broker.FeedConfig{
			JetStream: env.JS, Stream: "TASKS", Durable: durable, Owner: durable, Lease: time.Hour, Logger: slog.New(slog.NewTextHandler(&log, nil)),
			Handled: func() []string { return handled }, MaxBytes: func() int { return 1 << 20 },
		})
		must(t, err)
		must(t, feed.Bind(t.Context()))
		if _, got, _ := strings.Cut(strings.TrimSpace(log.String()), "subjects="); got != warnsOf {
			t.Errorf("%s, which handles %v, warns of %q, want %q:\n%s", durable, handled, got, warnsOf, &log)
		}
	}
	start("orders", "", "tasks.place") // Nothing has been sent.

	for _, subject := range []string{"tasks.amend", "tasks.refund"} {
		_, err := env.JS.Publish(t.Context(), subject, nil)
		must(t, err)
	}
	start("orders", "", "tasks.place")
	start("orders", "[tasks.amend]", "tasks.place", "tasks.amend")
	start("refunds", "[tasks.refund]", "tasks.refund")
	start("refunds", "", "tasks.refund")
}
