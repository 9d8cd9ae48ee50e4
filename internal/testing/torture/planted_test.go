//go:build torture

package main

import (
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
)

func TestTheTortureCatchesEachPlantedBug(t *testing.T) {
	program := filepath.Join(t.TempDir(), "torture")
	build := process.Options{Path: "go", Args: []string{"build", "-buildvcs=false", "-overlay", writeOverlay(t), "-o", program, "."}}
	if _, err := process.Run(t.Context(), build); err != nil {
		t.Fatalf("build with the planted bugs: %v", err)
	}
	for _, p := range plants {
		t.Run(string(p.breaks)+" "+p.name, func(t *testing.T) {
			t.Parallel()
			// A seed fixes the plan and not the timing, so a run can pass its hazard by.
			const seeds = 3
			var output string
			var err error
			for seed := 1; seed <= seeds; seed++ {
				output, err = process.Run(t.Context(), process.Options{Path: program, Env: []string{plantVariable + "=" + p.name}, Args: []string{
					"-tasks", "240", "-faults", "4", "-seed", strconv.Itoa(seed), "-kinds", p.kinds, "-scenarios", p.scenarios, "-logs", t.TempDir(),
				}})
				if err == nil {
					continue
				}
				_, findings, _ := strings.Cut(err.Error(), checkFailed)
				if strings.Contains(findings, string(p.breaks)+" is violated") {
					t.Logf("seed %d: %s:%s", seed, p.name, findings)
					return
				}
			}
			t.Fatalf("%s, and none of %d runs named %s: %v\n%s", p.name, seeds, p.breaks, err, output)
		})
	}
}
