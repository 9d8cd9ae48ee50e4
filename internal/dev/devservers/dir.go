package devservers

import (
	"errors"
	"os"
	"path/filepath"
)

// makeDir makes dir, or takes an existing one, for the account to write in.
func (a account) makeDir(dir string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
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
func (a account) tempDir(prefix string) (string, error) {
	var errs []error
	for _, parent := range []string{os.TempDir(), "/tmp"} {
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
