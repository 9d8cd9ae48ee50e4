package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// promise is a guarantee of docs/guarantees.md, or a feature that has none of its own.
type promise string

const (
	g1 promise = "G1" // A business write commits once.
	g2 promise = "G2" // No task is dropped.
	g3 promise = "G3" // A committed message is stored once, and no other is.
	g4 promise = "G4" // An outside call is not repeated.
	g5 promise = "G5" // A duplicate gets the first result, and a reused key is reported.
	g6 promise = "G6" // A wait ends once, as its senders were told.
	g7 promise = "G7" // Tasks with one ordering key keep their order.
	g8 promise = "G8" // Stored values come back as they went in.
	g9 promise = "G9" // A rerun retraces the run before it.

	g10 promise = "G10" // An answer goes only to who asked, and another caller's repeat is not forwarded.
	g11 promise = "G11" // Each tick of a schedule becomes one task.

	controls  promise = "Controls" // A task does not run in a pause, nor begin after its expiry.
	following promise = "Progress" // A reader ends with the events of the run that committed.

	needlessHold promise = "Holds" // A task is held only if an outcome is unknown.
)

const checkFailed = "the check failed"

// examplesShown is how many violations of each promise an error quotes.
const examplesShown = 5

// verdict is what the checker found.
type verdict struct {
	violations map[promise][]string
	// features counts how often each was seen at work. One that never was fails the run.
	features []feature
	// excuses counts what was seen where a guarantee ends.
	excuses    []feature
	recoveries recoveries
	// agents counts the generated agents among the numbered tasks.
	agents int
}

type feature struct {
	name  string
	count int
}

// violated notes a broken promise about the n-th task, claim or other such thing.
func (v *verdict) violated(p promise, thing string, n int, format string, args ...any) {
	v.add(p, fmt.Sprintf("%s %d: ", thing, n)+fmt.Sprintf(format, args...))
}

func (v *verdict) add(p promise, violation string) {
	if v.violations == nil {
		v.violations = map[promise][]string{}
	}
	v.violations[p] = append(v.violations[p], violation)
}

// committedOnce requires one row, and reports whether there is.
func (v *verdict) committedOnce(thing string, n, rows int) bool {
	switch {
	case rows == 0:
		v.violated(g2, thing, n, "it has no row")
	case rows > 1:
		v.violated(g1, thing, n, "it has %d rows", rows)
	}
	return rows == 1
}

func (v *verdict) saw(name string, count int) { v.features = append(v.features, feature{name, count}) }

func (v *verdict) excused(name string, count int) {
	v.excuses = append(v.excuses, feature{name, count})
}

func (v *verdict) violationCount() (count int) {
	for _, some := range v.violations {
		count += len(some)
	}
	return count
}

func (v *verdict) err() error {
	var lines []string
	for _, p := range slices.Sorted(maps.Keys(v.violations)) {
		all := v.violations[p]
		lines = append(lines, fmt.Sprintf("%s is violated %d times:", p, len(all)))
		for _, example := range all[:min(len(all), examplesShown)] {
			lines = append(lines, "  "+example)
		}
	}
	for _, f := range v.features {
		if f.count == 0 {
			lines = append(lines, "The run had none of these: "+f.name)
		}
	}
	if len(lines) == 0 {
		return nil
	}
	return errors.New(checkFailed + "\n" + strings.Join(lines, "\n"))
}
