package main

import (
	"os"
	"slices"
	"testing"
)

func TestMain(m *testing.M) {
	serveIfChild()
	os.Exit(m.Run())
}

func TestAPlanIsFixedByItsSeedAndHasEveryKind(t *testing.T) {
	same := func(a, b *fault) bool { return *a == *b }
	for _, count := range []int{len(kinds), 24, 500} {
		faults := plan(7, count, kinds)
		if len(faults) != count || !slices.EqualFunc(faults, plan(7, count, kinds), same) || slices.EqualFunc(faults, plan(8, count, kinds), same) {
			t.Errorf("the plan of %d faults has %d, or does not follow its seed", count, len(faults))
		}
		for _, k := range kinds {
			if !slices.ContainsFunc(faults, func(f *fault) bool { return f.kind == k }) {
				t.Errorf("the plan of %d faults lacks %s", count, k.name)
			}
		}
	}
}
