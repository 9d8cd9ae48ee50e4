package relaytest

import (
	"context"
	"log"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/migrations"
)

// Example starts servers for an Example function, which has no test to fail. The
// database is migrated and the broker has the stream.
func Example() (pool *pgxpool.Pool, js jetstream.JetStream, stop func()) {
	ctx := context.Background()
	servers := must(devservers.Start(ctx, devservers.Options{Postgres: devservers.PostgresOptions{Quick: true}, NATS: devservers.NATSOptions{Quick: true}}))
	pool = must(pgxpool.New(ctx, servers.Postgres.URL()))
	js = must(jetstream.New(must(nats.Connect(servers.NATS.URL()))))
	must(js.CreateStream(ctx, Events()))
	must(0, migrations.Up(ctx, pool, ""))
	return pool, js, func() {
		js.Conn().Close()
		pool.Close()
		must(0, servers.Close())
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}
