package mcpgateway

import (
	"testing"
	"time"

	"github.com/semel/semel/internal/store"
)

func TestALeaseThatIsRenewedBetweenTwoReadsDoesNotFreeAKey(t *testing.T) {
	lapsed := store.Effect{ID: store.NewToken(), State: store.EffectCalling, SinceDeadline: time.Second}
	renewed := lapsed
	renewed.SinceDeadline = -time.Second
	history := &store.ToolHistory{Named: &lapsed, Open: []*store.Effect{&renewed}}
	if got := decide(&call{key: "k"}, history, &store.Effect{ID: lapsed.ID}); got.action != inDoubt {
		t.Fatalf("the request is %s, want %s", handlingOf[got.action], handledUnknown)
	}
}
