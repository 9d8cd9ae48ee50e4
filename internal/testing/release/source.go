package release

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"strings"
)

// Commit is the commit of the last release.
const Commit = "a8ac3ec"

// Extract writes the files of the release to a directory that exists. The
// working directory must be inside a clone that has the commit.
func Extract(ctx context.Context, dir string) error {
	top, err := exec.CommandContext(ctx, "git", "rev-parse", "--show-toplevel").Output()
	if err != nil {
		return fmt.Errorf("the release is built from git history, and this is not a clone: %w", err)
	}
	archive, err := exec.CommandContext(ctx, "git", "-C", strings.TrimSpace(string(top)), "archive", Commit).Output()
	if err != nil {
		return fmt.Errorf("read the released commit %s; a shallow clone needs git fetch --unshallow: %w", Commit, err)
	}
	unpack := exec.CommandContext(ctx, "tar", "-x", "-f", "-", "-C", dir)
	unpack.Stdin = bytes.NewReader(archive)
	if output, err := unpack.CombinedOutput(); err != nil {
		return fmt.Errorf("unpack the release: %w\n%s", err, output)
	}
	return nil
}
