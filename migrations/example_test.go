package migrations_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/semel/semel/migrations"
)

func ExampleScript() {
	script, err := migrations.Script("billing", 0)
	if err != nil {
		log.Fatal(err)
	}
	// Save it as a migration of your own tool, to be run in one transaction.
	fmt.Println(strings.Contains(script, `CREATE TABLE "billing".migrations`))
	// Output: true
}
