//go:build slow || deployment

package semeltest_test

import (
	"context"
	"testing"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
)

func TestUpgradeDrillCatchesARenamedEffect(t *testing.T) {
	r := drillUpgrade(t, func(charge effect.Effect[int, string]) longHandler {
		charge.Name = "pay"
		return paying(charge, "deposit", oldQuote{900})
	})
	r.want(afterTheCharge+"repeated: ", "effect pay (deposit)", "of effect charge")
}

func TestUpgradeDrillCatchesARenamedMemoField(t *testing.T) {
	r := drillUpgrade(t, func(charge effect.Effect[int, string]) longHandler { return paying(charge, "deposit", newQuote{900}) })
	r.want("with an upgrade after memo is stored (quote):\n  misread: ", `has "cents"`, `lacks "amount"`)
}

func TestUpgradeDrillCatchesACallThatWasRemoved(t *testing.T) {
	r := drillUpgrade(t, func(effect.Effect[int, string]) longHandler {
		return func(context.Context, *consumer.LongTask[int]) (string, error) { return "", nil }
	})
	r.want(afterTheCharge+`skipped: task "k" of pay is held (unreached_call)`, "what an earlier run did: effect charge (deposit)")
}

func TestUpgradeDrillPassesSafeChanges(t *testing.T) {
	type widerQuote struct {
		Amount   int    `json:"cents"`
		Currency string `json:"currency"`
	}
	r := drillUpgrade(t, func(charge effect.Effect[int, string]) longHandler {
		charge.Name, charge.FormerNames = "pay", []string{"charge"}
		return paying(charge, "deposit", widerQuote{900, "EUR"})
	})
	if len(r.failures) > 0 {
		t.Errorf("a safe upgrade failed: %q", r.failures)
	}
}

func TestUpgradeDrillCatchesARenamedLabel(t *testing.T) {
	r := drillUpgrade(t, func(charge effect.Effect[int, string]) longHandler { return paying(charge, "payment", oldQuote{900}) })
	r.want(afterTheCharge+"repeated: ", `effect charge (payment)`, `label "deposit"`, "after effect's call (charge):\n  skipped: ")
}
