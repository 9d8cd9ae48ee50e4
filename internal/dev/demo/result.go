package demo

import (
	"errors"
	"fmt"
)

// result is one thing that was counted, on both sides.
type result struct {
	what    string
	tallies [2]tally
}

// tally compares what was found with one for each task.
type tally struct{ found, lost, doubled int }

// newTally takes how often each id was found. An id that was never sent counts
// as doubled: it is one too many.
func newTally(found map[string]int, tasks int, id func(int) string) (t tally) {
	for _, n := range found {
		t.found += n
	}
	for i := range tasks {
		if found[id(i)] == 0 {
			t.lost++
		}
	}
	t.doubled = t.found - (tasks - t.lost)
	return t
}

// judge says what Semel lost or doubled.
func judge(results []result) error {
	var errs []error
	for _, r := range results {
		if t := r.tallies[withSemel]; t.lost > 0 || t.doubled > 0 {
			errs = append(errs, fmt.Errorf("%s: Semel lost %d and doubled %d", r.what, t.lost, t.doubled))
		}
	}
	return errors.Join(errs...)
}
