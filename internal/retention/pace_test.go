package retention

import (
	"testing"
	"time"
)

func TestAPurgeRestsNoLongerThanKeepsItAhead(t *testing.T) {
	const took = 10 * time.Millisecond
	for added, want := range map[float64]time.Duration{
		0: restFactor * took, 1000: restFactor * took, 20_000: 30 * time.Millisecond, 1_000_000: 0,
	} {
		if got := restAfterFullRound(took, added).Round(time.Microsecond); got != want {
			t.Errorf("beside %.0f new rows a second it rests %s, want %s", added, got, want)
		}
	}
}
