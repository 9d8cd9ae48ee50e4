package testenv_test

import (
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEnvsShareNothing(t *testing.T) {
	t.Parallel()
	for range 3 {
		env := testenv.New(t)
		env.Exec(`CREATE TABLE orders (id int); INSERT INTO orders VALUES (1)`)
		env.Stream("EVENTS", "events.>")
		if _, err := env.JS.Publish(t.Context(), "events.placed", nil); err != nil {
			t.Fatal(err)
		}
		rows, messages := env.Count(`SELECT count(*) FROM orders`), len(env.Messages("EVENTS"))
		if rows != 1 || messages != 1 {
			t.Fatalf("%d rows and %d messages, want one of each", rows, messages)
		}
	}
}

func TestMessagesPassesOverDeletedOnes(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	stream := env.Stream("EVENTS", "events.>")
	if got := env.Messages("EVENTS"); len(got) != 0 {
		t.Fatalf("a new stream has %d messages", len(got))
	}
	for _, body := range []string{"a", "b", "c"} {
		if _, err := env.JS.Publish(t.Context(), "events.placed", []byte(body)); err != nil {
			t.Fatal(err)
		}
	}
	if err := stream.DeleteMsg(t.Context(), 2); err != nil {
		t.Fatal(err)
	}
	var got string
	for _, message := range env.Messages("EVENTS") {
		got += string(message.Data)
	}
	if got != "ac" {
		t.Fatalf("got %q, want a and c", got)
	}
}

func TestClientsOutliveARestartOfBothServers(t *testing.T) {
	t.Parallel()
	env := testenv.NewPrivate(t)
	env.Exec(`CREATE TABLE orders AS SELECT 1 AS id`)
	env.Stream("EVENTS", "events.>")

	env.NATS.Stop()
	for _, err := range []error{env.Postgres.Crash(), env.Postgres.Start(t.Context()), env.NATS.Start()} {
		if err != nil {
			t.Fatal(err)
		}
	}
	testenv.Eventually(t, "both clients are back", func() bool {
		return env.Pool.Ping(t.Context()) == nil && env.Conn.Stats().Reconnects > 0 && env.Conn.IsConnected()
	})
	if rows, messages := env.Count(`SELECT count(*) FROM orders`), len(env.Messages("EVENTS")); rows != 1 || messages != 0 {
		t.Fatalf("%d rows and %d messages after the restart", rows, messages)
	}
}
