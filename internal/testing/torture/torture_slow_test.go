//go:build slow || deployment

package main

import (
	"strings"
	"testing"
)

func TestEveryTaskTakesEffectOnceUnderEveryFault(t *testing.T) {
	var out strings.Builder
	faults := len(quickKinds())
	err := torture(t.Context(), settings{tasks: minShare * faults, faults: faults, seed: 1, kinds: quickKinds(), logs: t.TempDir(), progress: t.Output()}, &out)
	if t.Log(out.String()); err != nil {
		t.Fatal(err)
	}
}
