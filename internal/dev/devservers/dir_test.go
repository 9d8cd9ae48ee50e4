package devservers

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// It matters most as root, where Postgres runs as another user.
func TestBothServersStartInADirectoryThatIsNew(t *testing.T) {
	t.Parallel()
	top, err := os.MkdirTemp("", "semel-new-")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(top) })
	must(t, os.Chmod(top, 0o755))
	dir := filepath.Join(top, "not there", "yet")
	stack, err := Start(t.Context(), Options{
		Postgres: PostgresOptions{Source: SourceInstalled, Dir: filepath.Join(dir, "postgres")},
		NATS:     NATSOptions{Dir: filepath.Join(dir, "nats")},
	})
	must(t, err)
	must(t, stack.Close())
}

func TestADirectoryThatCannotBeUsedIsNotBlamedOnAMissingPostgres(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(file, nil, 0o600))
	_, err := StartPostgres(t.Context(), PostgresOptions{Own: true, Dir: filepath.Join(file, "postgres")})
	if !errors.Is(err, errBadDir) || strings.Contains(err.Error(), "install Postgres") {
		t.Errorf("got %v", err)
	}
}
