package gateway

import (
	"testing"
	"time"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
)

func TestALeaseThatIsRenewedBetweenTwoReadsDoesNotFreeAKey(t *testing.T) {
	lapsed := journal.Effect{ID: pg.NewToken(), State: journal.EffectCalling, SinceDeadline: time.Second}
	renewed := lapsed
	renewed.SinceDeadline = -time.Second
	history := &ToolHistory{Named: &lapsed, Open: []*journal.Effect{&renewed}}
	if got := decide(&call{key: "k"}, history, &journal.Effect{ID: lapsed.ID}); got.action != inDoubt {
		t.Fatalf("the request is %s, want %s", handlingOf[got.action], handledUnknown)
	}
}
