package devservers

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/semel/semel/internal/dev/process"
)

// account is who runs the server. The zero value is the current user.
type account struct{ user *process.User }

// errBadDir marks a data directory that no other source of Postgres could use either.
var errBadDir = errors.New("the data directory cannot be used")

// makeParents makes the directories above dir that are missing, and lets any
// user pass through them, whatever the umask. It changes none that exists.
func makeParents(dir string) error {
	if dir == "" {
		return nil
	}
	parent := filepath.Dir(filepath.Clean(dir))
	if _, err := os.Stat(parent); !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return err
	}
	if err := makeParents(parent); err != nil {
		return err
	}
	if err := os.MkdirAll(parent, 0o711); err != nil {
		return err
	}
	return os.Chmod(parent, 0o711)
}

// makeDir makes dir, or takes an existing one, for the account to write in.
func (a account) makeDir(dir string) error {
	if err := makeParents(dir); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := a.own(dir); err != nil {
		return err
	}
	return a.checkAccess(dir)
}

// tempDir falls back on /tmp, since root's TMPDIR may be closed to the account.
func (a account) tempDir(prefix string, inMemory bool) (string, error) {
	parents := []string{os.TempDir(), "/tmp"}
	if inMemory {
		parents = append(memoryDirs(), parents...)
	}
	var errs []error
	for _, parent := range parents {
		parent, err := filepath.Abs(parent)
		if err != nil {
			return "", err
		}
		dir, err := os.MkdirTemp(parent, prefix)
		if err != nil {
			return "", errors.Join(append(errs, err)...)
		}
		if err = a.makeDir(dir); err == nil {
			return dir, nil
		}
		errs = append(errs, err, os.Remove(dir))
	}
	return "", errors.Join(errs...)
}

// keptDir prepares the directory that the user has named.
func (a account) keptDir(name string) (string, error) {
	dir, err := filepath.Abs(name)
	if err == nil {
		err = a.makeDir(dir)
	}
	if err != nil {
		return "", fmt.Errorf("%w: %w; choose another, for example below /var/tmp", errBadDir, err)
	}
	return dir, nil
}
