//go:build torture

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

func TestTheTortureCatchesEachPlantedBug(t *testing.T) {
	program := filepath.Join(t.TempDir(), "torture")
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-overlay", writeOverlay(t), "-o", program, ".")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build with the planted bugs: %v\n%s", err, output)
	}
	for _, p := range plants {
		t.Run(string(p.breaks)+" "+p.name, func(t *testing.T) {
			t.Parallel()
			// A seed fixes the plan and not the timing, so a run can pass its hazard by.
			const seeds = 3
			var output []byte
			var err error
			for seed := 1; seed <= seeds; seed++ {
				run := exec.Command(program, "-tasks", "400", "-faults", "4", "-seed", strconv.Itoa(seed), "-released=false",
					"-kinds", p.kinds, "-scenarios", p.scenarios, "-logs", t.TempDir())
				run.Env = append(os.Environ(), plantVariable+"="+p.name)
				output, err = run.CombinedOutput()
				_, findings, _ := strings.Cut(string(output), checkFailed)
				if err != nil && strings.Contains(findings, string(p.breaks)+" is violated") {
					t.Logf("seed %d: %s:%s", seed, p.name, findings)
					return
				}
			}
			t.Fatalf("%s, and none of %d runs named %s: %v\n%s", p.name, seeds, p.breaks, err, output)
		})
	}
}
