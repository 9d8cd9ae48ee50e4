package devservers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// findBinaries returns the directory of an installed Postgres server.
func findBinaries(ctx context.Context) (string, error) {
	if dir := os.Getenv(EnvBin); dir != "" {
		if !hasServer(dir) {
			return "", fmt.Errorf("%s is %q, which does not hold initdb and postgres", EnvBin, dir)
		}
		return filepath.Abs(dir)
	}
	var dirs []string
	if path, err := exec.LookPath("initdb"); err == nil {
		if path, err = filepath.EvalSymlinks(path); err == nil {
			dirs = append(dirs, filepath.Dir(path))
		}
	}
	if out, err := exec.CommandContext(ctx, "pg_config", "--bindir").Output(); err == nil {
		dirs = append(dirs, strings.TrimSpace(string(out)))
	}
	for _, pattern := range []string{
		"/usr/lib/postgresql/*/bin",
		"/usr/pgsql-*/bin",
		"/usr/libexec/postgresql*",
		"/usr/local/pgsql/bin",
		"/opt/homebrew/opt/postgresql*/bin",
		"/usr/local/opt/postgresql*/bin",
		"/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
		"/Applications/Postgres.app/Contents/Versions/*/bin",
		`C:\Program Files\PostgreSQL\*\bin`,
	} {
		dirs = append(dirs, newestFirst(pattern)...)
	}
	if i := slices.IndexFunc(dirs, hasServer); i >= 0 {
		return dirs[i], nil
	}
	return "", errors.New("initdb and postgres are not on PATH or in the usual places")
}

// hasServer tells a server from a client-only package, which may have initdb.
func hasServer(dir string) bool {
	_, noInitdb := exec.LookPath(filepath.Join(dir, "initdb"))
	_, noPostgres := exec.LookPath(filepath.Join(dir, "postgres"))
	return noInitdb == nil && noPostgres == nil
}

var majorVersion = regexp.MustCompile(`(\d+)(\.\d+)*\D*$`)

// newestFirst orders matches by number, since "9.6" sorts after "17" as text.
func newestFirst(pattern string) []string {
	major := func(dir string) (n int) {
		if match := majorVersion.FindStringSubmatch(dir); match != nil {
			n, _ = strconv.Atoi(match[1])
		}
		return n
	}
	dirs, _ := filepath.Glob(pattern) // The only error is a malformed pattern.
	slices.SortStableFunc(dirs, func(a, b string) int { return major(b) - major(a) })
	return dirs
}
