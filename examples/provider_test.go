package examples_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/demo/provider"
)

// A customer is named "mishap/number", after what becomes of its first call.
const healthy provider.Mishap = "healthy"

func newProvider(t *testing.T) *provider.Server {
	p, err := provider.Start(provider.Config{BreakFirstLookup: true, Plan: func(c provider.Call) provider.Fate {
		name, _, _ := strings.Cut(c.Customer, "/")
		switch mishap := provider.Mishap(name); {
		case c.Reference == "" || c.Cents != centsOf(c.Customer):
			return provider.Fate{Mishap: provider.Invalid}
		case c.Nth == 1 && mishap != healthy:
			return provider.Fate{Mishap: mishap}
		}
		return provider.Fate{}
	}})
	must(t, err)
	t.Cleanup(p.Close)
	return p
}

// centsOf is the only amount that the provider accepts for a customer.
func centsOf(customer string) int64 {
	if strings.HasSuffix(customer, "/large") {
		return 50_001
	}
	return 100
}

// paidAt lists the customer of each payment at a service, and the same with its id.
func paidAt(p *provider.Server, service string) (customers, withIDs []string) {
	for _, paid := range p.Payments() {
		if paid.Service == service {
			customers, withIDs = append(customers, paid.Customer), append(withIDs, fmt.Sprint(paid.Customer, " ", paid.ID))
		}
	}
	return customers, withIDs
}
