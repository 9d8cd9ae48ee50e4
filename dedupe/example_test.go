package dedupe_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/testing/relaytest"
)

func ExampleDo() {
	pool, _, stop := relaytest.Example() // Throwaway servers, migrated.
	defer stop()
	inbox, err := dedupe.New(dedupe.Config{Pool: pool, Name: "orders"})
	if err != nil {
		log.Panic(err)
	}

	ctx := semel.WithKey(context.Background(), "order-1")
	for _, request := range []string{`{"cents":100}`, `{ "cents": 100 }`, `{"cents":999}`} {
		receipt, err := dedupe.Do(ctx, inbox, dedupe.FingerprintOf("place", []byte(request)), func(context.Context, pgx.Tx) (string, error) {
			fmt.Println("placing the order")
			return "receipt-1", nil
		})
		fmt.Printf("%q, conflict: %v\n", receipt, errors.Is(err, semel.ErrConflict))
	}
	// Output:
	// placing the order
	// "receipt-1", conflict: false
	// "receipt-1", conflict: false
	// "", conflict: true
}

func ExampleInbox_Claim() {
	pool, _, stop := relaytest.Example() // Throwaway servers, migrated.
	defer stop()
	inbox, err := dedupe.New(dedupe.Config{Pool: pool, Name: "orders"})
	if err != nil {
		log.Panic(err)
	}

	ctx := semel.WithKey(context.Background(), "order-1")
	for range 2 {
		err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			fresh, err := inbox.Claim(ctx, tx, dedupe.FingerprintOf("place", []byte(`{"cents":100}`)))
			fmt.Println("fresh:", fresh) // If it is, write in tx.
			return err
		})
		if err != nil {
			log.Panic(err)
		}
	}
	// Output:
	// fresh: true
	// fresh: false
}

func ExampleFingerprintOf() {
	first := dedupe.FingerprintOf("refund", []byte(`{"order":"o1","why":"It broke."}`), "order")
	second := dedupe.FingerprintOf("refund", []byte(`{"why":"Arrived broken","order":"o1"}`), "order")
	fmt.Println(first == second)
	// Output: true
}
