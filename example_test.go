package semel_test

import (
	"errors"
	"fmt"
	"time"

	"github.com/semel/semel"
)

func ExampleDeriveKey() {
	fmt.Println(semel.DeriveKey("place-order", "o1"))
	// Output: 45a8fd050958a89c9ddb8e252d341f98
}

func ExampleIdentity_Handoff() {
	atA := semel.Identity{Key: "trip-7"}
	backAtA := atA.Handoff("a", "book").Handoff("b", "review")
	fmt.Println(backAtA.Key, backAtA.Hop == atA.Hop)
	// Output: trip-7 false
}

func ExampleClassify() {
	err := fmt.Errorf("charge: %w", semel.RetryAfter(time.Minute, errors.New("rate limited")))
	class, wait := semel.Classify(err)
	fmt.Println(class == semel.ClassDefinite, wait)
	// Output: true 1m0s
}
