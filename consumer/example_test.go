package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/migrations"
)

type Payment struct {
	Account string `json:"account"`
	Cents   int    `json:"cents"`
}

// A task that is sent twice commits once, and both senders get its result.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	pool, js, closeServers := exampleServers(ctx)
	defer closeServers()

	w, err := consumer.New(consumer.Config{Pool: pool, JetStream: js, Stream: "TASKS", Name: "payments"})
	check(err)
	consumer.Handle(w, "tasks.pay", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[Payment]) (id int, err error) {
		task.Emit("paid", "events.paid", task.Data) // Sent if and when tx commits.
		err = tx.QueryRow(ctx, `INSERT INTO payments (account, cents) VALUES ($1, $2) RETURNING id`, task.Data.Account, task.Data.Cents).Scan(&id)
		return id, err
	})
	drained := make(chan error)
	go func() { drained <- w.Run(ctx) }()

	key := semel.NewKey()
	for range 2 {
		fmt.Println(consumer.SubmitAndWait[int](ctx, js, "tasks.pay", key, Payment{Account: "ada", Cents: 100}))
	}
	_, err = consumer.SubmitAndWait[int](ctx, js, "tasks.pay", key, Payment{Account: "ada", Cents: 999})
	fmt.Println("conflict:", errors.Is(err, semel.ErrConflict))

	stop()
	check(<-drained)
	// Output:
	// 1 <nil>
	// 1 <nil>
	// conflict: true
}

// One statement writes the whole batch. A task that fails it is singled out, and
// the others commit.
func ExampleHandleBatch() {
	ctx, stop := context.WithCancel(context.Background())
	pool, js, closeServers := exampleServers(ctx)
	defer closeServers()

	w, err := consumer.New(consumer.Config{Pool: pool, JetStream: js, Stream: "TASKS", Name: "payments", Logger: slog.New(slog.DiscardHandler)})
	check(err)
	consumer.HandleBatch(w, "tasks.pay", func(ctx context.Context, tx pgx.Tx, tasks []*consumer.Task[Payment]) ([]struct{}, error) {
		var accounts []string
		var cents []int
		for _, task := range tasks {
			if task.Data.Cents < 1 {
				return nil, semel.Permanent(errors.New("nothing to pay"))
			}
			accounts, cents = append(accounts, task.Data.Account), append(cents, task.Data.Cents)
		}
		_, err := tx.Exec(ctx, `INSERT INTO payments (account, cents) SELECT * FROM unnest($1::text[], $2::int[])`, accounts, cents)
		return nil, err
	})
	drained := make(chan error)
	go func() { drained <- w.Run(ctx) }()

	for i, cents := range []int{100, 0, 300} {
		_, err := consumer.SubmitAndWait[struct{}](ctx, js, "tasks.pay", fmt.Sprint("invoice-", i), Payment{Account: "ada", Cents: cents})
		fmt.Println(cents, "parked:", errors.Is(err, semel.ErrParked))
	}

	stop()
	check(<-drained)
	// Output:
	// 100 parked: false
	// 0 parked: true
	// 300 parked: false
}

// exampleServers stands in for your own Postgres and NATS.
func exampleServers(ctx context.Context) (*pgxpool.Pool, jetstream.JetStream, func()) {
	postgres, err := devservers.StartPostgres(ctx, devservers.PostgresOptions{Quick: true})
	check(err)
	broker, err := devservers.StartNATS(devservers.NATSOptions{Quick: true})
	check(err)
	pool, err := pgxpool.New(ctx, postgres.URL())
	check(err)
	check(migrations.Up(ctx, pool, ""))
	_, err = pool.Exec(ctx, `CREATE TABLE payments (id serial, account text, cents int)`)
	check(err)
	conn, err := nats.Connect(broker.URL(), nats.MaxReconnects(-1))
	check(err)
	js, err := jetstream.New(conn)
	check(err)
	for name, subject := range map[string]string{"TASKS": "tasks.>", "EVENTS": "events.>"} {
		_, err = js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{subject}})
		check(err)
	}
	return pool, js, func() {
		conn.Close()
		pool.Close()
		check(errors.Join(broker.Close(), postgres.Close()))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
