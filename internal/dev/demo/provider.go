package demo

import (
	"fmt"
	"time"

	"github.com/semel/semel/internal/dev/demo/provider"
)

// The first call for one invoice in so many is dropped after, or before, it is charged.
const (
	dropAfterEvery  = 10
	dropBeforeEvery = 20
	providerLatency = 100 * time.Millisecond
)

// fateOf depends on the invoice alone, so both sides meet the same faults.
func fateOf(c provider.Call) provider.Fate {
	var invoice int
	_, _ = fmt.Sscanf(c.Customer, invoiceFormat, &invoice) // Only the demo calls, and always for an invoice.
	strikes := func(number, every int) bool { return c.Nth == 1 && number%every == 0 }
	switch {
	case c.Service == mailTool && strikes(invoice, slowEvery):
		return provider.Fate{Delay: slowCall}
	case c.Service == mailTool:
		return provider.Fate{}
	case strikes(invoice, dropAfterEvery):
		return provider.Fate{Delay: providerLatency, Mishap: provider.DropAfter}
	case strikes(invoice+1, dropBeforeEvery):
		return provider.Fate{Delay: providerLatency, Mishap: provider.DropBefore}
	}
	return provider.Fate{Delay: providerLatency}
}

// served is how often a side's provider has carried out a service for each invoice.
func (d *demo) served(s side, service string) map[string]int {
	times := map[string]int{}
	for _, p := range d.providers[s].Payments() {
		if p.Service == service {
			times[p.Customer]++
		}
	}
	return times
}
