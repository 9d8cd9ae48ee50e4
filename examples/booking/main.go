// Command booking is a worker that charges for trips at a provider which does not
// deduplicate, and does not always answer. Each trip is charged once.
//
//	go run ./cmd/semel dev
//	go run ./examples/booking
//	go run ./cmd/semel submit tasks.trips.book --key t1 --wait '{"trip_id":"t1","customer":"c1","cents":100}'
//
// PROVIDER_URL names the provider. Without it, a flaky stand-in is started.
package main

import (
	"context"
	"errors"
	"flag"
	"strconv"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/examples/internal/app"
	"github.com/semel/semel/examples/internal/payments"
)

// The table has no unique constraint, so that a duplicate would show.
const tables = `CREATE TABLE IF NOT EXISTS trips (trip_id text NOT NULL, charge_id text NOT NULL);`

// Trip is the task.
type Trip struct {
	ID       string `json:"trip_id"`
	Customer string `json:"customer"`
	Cents    int64  `json:"cents"`
}

// Booking is the task's result.
type Booking struct {
	TripID   string `json:"trip_id"`
	ChargeID string `json:"charge_id"`
}

// Booked is the event.
type Booked struct {
	TripID string `json:"trip_id"`
}

type booker struct {
	charge effect.Effect[payments.Request, payments.Payment]
}

// book may run many times for one trip. The ledger replays a charge that was made.
func (b booker) book(ctx context.Context, task *consumer.LongTask[Trip]) (Booking, error) {
	trip := task.Data
	// The key already names the trip, and a trip has one fare.
	paid, err := b.charge.Do(ctx, "fare", payments.Request{Customer: trip.Customer, Cents: trip.Cents})
	if err != nil {
		return Booking{}, err
	}
	// Only now does the task hold a connection. It commits when book returns.
	tx, err := task.Tx(ctx)
	if err != nil {
		return Booking{}, err
	}
	if _, err := tx.Exec(ctx, `INSERT INTO trips (trip_id, charge_id) VALUES ($1, $2)`, trip.ID, paid.ID); err != nil {
		return Booking{}, err
	}
	task.Emit("booked", "events.trips.booked", Booked{TripID: trip.ID})
	return Booking{TripID: trip.ID, ChargeID: paid.ID}, nil
}

type settings struct {
	lease, callTimeout, settle time.Duration
	noLookup                   bool
}

func main() {
	var s settings
	flag.DurationVar(&s.lease, "lease", 30*time.Second, "how soon a dead copy's work is taken over")
	flag.DurationVar(&s.callTimeout, "call-timeout", 5*time.Second, "how long to wait for the provider")
	flag.DurationVar(&s.settle, "settle", 5*time.Second, "how long after its timeout a call may still be charged")
	flag.BoolVar(&s.noLookup, "no-lookup", false, "hold an unknown outcome for a person, instead of asking the provider")
	app.Main(s.run)
}

func (s *settings) run(ctx context.Context) error {
	if s.callTimeout <= 0 || s.settle < 0 {
		return errors.New("-call-timeout must be above zero, and -settle not below")
	}
	servers, err := app.Connect(ctx, tables+payments.Charges.Tables())
	if err != nil {
		return err
	}
	defer servers.Close()
	provider, err := payments.Open(payments.Charges, servers.Pool)
	if err != nil {
		return err
	}
	defer provider.Close()

	charge := effect.Effect[payments.Request, payments.Payment]{
		Name:    "charge",
		Call:    provider.Pay,
		Timeout: s.callTimeout,
		Settle:  max(s.settle, time.Nanosecond), // Zero would mean the default.
		// With a provider this flaky, a short run of unknowns is no sign of an outage.
		PauseAfter: 50,
		LookAlike: &effect.LookAlike[payments.Request]{
			Exact:  func(c payments.Request) []string { return []string{c.Customer, strconv.FormatInt(c.Cents, 10)} },
			Window: 10 * time.Minute,
		},
	}
	if !s.noLookup {
		charge.Lookup = provider.LookUp
	}
	w, err := consumer.New(consumer.Config{
		Pool: servers.Pool, JetStream: servers.JetStream, Stream: "TASKS", Name: "booking", Lease: s.lease,
		Effects:     []effect.Declared{charge},
		MaxAttempts: 200, MinBackoff: 100 * time.Millisecond, MaxBackoff: 2 * time.Second,
	})
	if err != nil {
		return err
	}
	consumer.HandleLong(w, "tasks.trips.book", booker{charge}.book)
	return w.Run(ctx)
}
