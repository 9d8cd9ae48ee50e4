package main

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func TestRelayPublishesTheOutboxUntilStopped(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Stream("EVENTS", "events.>")
	devRun(t.Context(), env, "", "relay", "--schema", "mine").require(t, 1, "semel migrate")
	devRun(t.Context(), env, "", "migrate", "--schema", "mine").require(t, 0)

	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan devOutcome, 1)
	go func() { ended <- devRun(ctx, env, "", "relay", "--schema", "mine", "--poll", "20ms") }()
	box, err := outbox.New(outbox.Config{Name: "shop", Schema: "mine"})
	devMust(t, err)
	devMust(t, pgx.BeginFunc(ctx, env.Pool, func(tx pgx.Tx) error { return box.Enqueue(ctx, tx, "events.a", "k", []byte("hello")) }))
	testenv.Eventually(t, "the row to be sent", func() bool { return env.Count(`SELECT count(*) FROM mine.relay_sent`) == 1 })
	stop()
	testenv.Receive(t, "the relay to stop", ended).require(t, 0)
	if got := env.Messages("EVENTS"); len(got) != 1 || string(got[0].Data) != "hello" {
		t.Errorf("the stream holds %v", got)
	}
}
