//go:build torture

package main

import (
	"strings"
	"testing"
)

func TestEveryKindOfFault(t *testing.T) {
	const faults = 24
	var out strings.Builder
	err := torture(t.Context(), settings{tasks: minShare * faults, faults: faults, seed: 1, logs: t.TempDir(), progress: t.Output()}, &out)
	if t.Log(out.String()); err != nil {
		t.Fatal(err)
	}
}
