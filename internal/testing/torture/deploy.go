package main

import (
	"context"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/semel/semel/internal/testing/release"
)

// classicSource is the part of the worker that the last release can compile.
//
//go:embed classic_*.go
var classicSource embed.FS

const releasedMain = `package main

func main() { serveIfWorker() }

func newerConsumers(workerSettings) []consumerSpec { return nil }
`

// buildReleased builds the worker against the last release of the library.
func (r *rig) buildReleased(ctx context.Context) error {
	source, err := os.MkdirTemp("", "semel-release-")
	if err != nil {
		return err
	}
	r.closers = append(r.closers, func() { _ = os.RemoveAll(source) }) // At worst a temporary directory stays.
	if err := release.Extract(ctx, source); err != nil {
		return err
	}
	dir := filepath.Join(source, "internal", "classic")
	if err := os.CopyFS(dir, classicSource); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "main.go"), []byte(releasedMain), 0o600); err != nil {
		return err
	}
	r.lastRelease = build{releasedBuild, filepath.Join(source, "worker")}
	// With -trimpath, the next run finds the release in the build cache.
	compile := exec.CommandContext(ctx, "go", "build", "-trimpath", "-buildvcs=false", "-o", r.lastRelease.path)
	compile.Dir = dir
	if output, err := compile.CombinedOutput(); err != nil {
		return fmt.Errorf("build the worker against release %s: %w\n%s", release.Commit, err, output)
	}
	return nil
}

// deploy replaces the workers one after another, and each must drain. Every
// deploy upgrades the released worker. One in the first half of the plan also
// takes the next worker back to the release, so that the two go on side by side.
func (r *rig) deploy(ctx context.Context, f *fault) (int, error) {
	r.deployLock.Lock()
	defer r.deployLock.Unlock()
	r.deploys++
	r.upgraded = r.upgraded || f.number > r.faults/2
	keepRelease := r.released && !r.upgraded
	for i := range r.workers {
		next := r.current
		if keepRelease && i == r.deploys%len(r.workers) {
			next = r.lastRelease
		}
		if err := r.replace(ctx, f, &r.workers[i], next); err != nil {
			return i, err
		}
	}
	return len(r.workers), nil
}

func (r *rig) replace(ctx context.Context, f *fault, w *worker, next build) error {
	w.Lock()
	defer w.Unlock()
	if !w.isCurrent() { // A release that never worked would prove nothing.
		if err := r.awaitRowsBy(ctx, f, releasedBuild+"-%", time.Time{}, classicTables); err != nil {
			return err
		}
	}
	r.feed.topUp()
	if err := r.whenActive(ctx, f, "application_name = '"+w.name+"' AND xact_start IS NOT NULL"); err != nil {
		return err
	}
	if err := r.drain(ctx, w); err != nil {
		return err
	}
	w.build = next
	return w.start()
}
