//go:build torture

package main

import (
	"os"
	"os/exec"
	"path/filepath"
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
			run := exec.Command(program, "-tasks", "400", "-faults", "4", "-released=false", "-kinds", p.kinds, "-scenarios", p.scenarios, "-logs", t.TempDir())
			run.Env = append(os.Environ(), plantVariable+"="+p.name)
			output, err := run.CombinedOutput()
			_, findings, _ := strings.Cut(string(output), checkFailed)
			if err == nil || !strings.Contains(findings, string(p.breaks)+" is violated") {
				t.Fatalf("%s, and the run did not name %s: %v\n%s", p.name, p.breaks, err, output)
			}
			t.Logf("%s:%s", p.name, findings)
		})
	}
}
