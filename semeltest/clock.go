package semeltest

import "time"

// skips is the calls of Advance. The time in a message's header cannot be moved as a row's is.
type skips []skip

type skip struct {
	at     time.Time
	length time.Duration
}

func (all skips) since(t time.Time) (total time.Duration) {
	for _, s := range all {
		if s.at.After(t) {
			total += s.length
		}
	}
	return total
}
