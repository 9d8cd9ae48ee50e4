package effect_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/migrations"
)

// The provider charges the card and its reply is lost. The ledger asks what
// happened, and the retry gets the same plan and the same charge.
func Example() {
	pool, stop := examplePool()
	defer stop()
	ledger, err := effect.NewLedger(effect.Config{Pool: pool, Name: "shop"})
	check(err)

	charges := map[string]int{} // the provider's records
	chargeCard := effect.Effect[int, string]{
		Name: "charge-card",
		Call: func(_ context.Context, reference string, cents int) (string, error) {
			fmt.Println("charging", cents)
			charges[reference] = cents
			return "", errors.New("connection reset")
		},
		Lookup: func(_ context.Context, reference string, _ int) (string, effect.Status, error) {
			if _, ok := charges[reference]; ok {
				return "ch_1", effect.Done, nil
			}
			return "", effect.Absent, nil
		},
	}

	for attempt := 1; attempt <= 2; attempt++ {
		ctx := ledger.Context(semel.WithKey(context.Background(), "checkout-42"))
		cents, err := effect.Memo(ctx, "price", func(context.Context) (int, error) { return 1000 * attempt, nil })
		check(err)
		id, err := chargeCard.Do(ctx, "order-42", cents)
		check(err)
		fmt.Println("attempt", attempt, "paid", cents, "with", id)
	}
	// Output:
	// charging 1000
	// attempt 1 paid 1000 with ch_1
	// attempt 2 paid 1000 with ch_1
}

func ExampleAbandon() {
	pool, stop := examplePool()
	defer stop()
	ledger, err := effect.NewLedger(effect.Config{Pool: pool, Name: "trips"})
	check(err)

	book := effect.Effect[string, string]{
		Name: "book",
		Call: func(_ context.Context, _, what string) (string, error) { return what + " 17", nil },
		Undo: func(_ context.Context, _, _, booking string) error {
			fmt.Println("cancelling", booking)
			return nil
		},
	}
	ctx := ledger.Context(semel.WithKey(context.Background(), "trip-7"))
	for _, what := range []string{"flight", "hotel"} {
		_, err = book.Do(ctx, what, what)
		check(err)
	}
	check(effect.Abandon(ctx, book))

	_, err = book.Do(ctx, "flight", "flight")
	fmt.Println(errors.Is(err, effect.ErrUndone))
	// Output:
	// cancelling hotel 17
	// cancelling flight 17
	// true
}

// examplePool is a migrated, throwaway database.
func examplePool() (pool *pgxpool.Pool, stop func()) {
	ctx := context.Background()
	postgres, err := devservers.StartPostgres(ctx, devservers.PostgresOptions{Quick: true})
	check(err)
	pool, err = pgxpool.New(ctx, postgres.URL())
	check(err)
	check(migrations.Up(ctx, pool, ""))
	return pool, func() { pool.Close(); check(postgres.Close()) }
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
