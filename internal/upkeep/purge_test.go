package upkeep

import (
	"testing"
	"time"
)

func TestAPurgeRestsNoLongerThanKeepsItAhead(t *testing.T) {
	const took = 10 * time.Millisecond
	for added, want := range map[float64]time.Duration{
		0: restFactor * took, 1000: restFactor * took, 20_000: 30 * time.Millisecond, 1_000_000: 0,
	} {
		if got := restAfterFullRound(PurgeBatch, took, added).Round(time.Microsecond); got != want {
			t.Errorf("beside %.0f new rows a second it rests %s, want %s", added, got, want)
		}
	}
}

func TestARoundGrowsWithTheIntake(t *testing.T) {
	for added, want := range map[float64]int{0: PurgeBatch, 1000: PurgeBatch, 20_000: 5000, 1_000_000: 10 * PurgeBatch} {
		if got := roundSize(added); got != want {
			t.Errorf("beside %.0f new rows a second a round deletes %d, want %d", added, got, want)
		}
	}
}
