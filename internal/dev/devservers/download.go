package devservers

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	embeddedpostgres "github.com/fergusstrange/embedded-postgres"
)

const downloadVersion = embeddedpostgres.V17

// downloadBinaries returns the directory of downloaded binaries, and fetches
// them if this machine has not done so before.
func downloadBinaries(ctx context.Context, opts PostgresOptions) (string, error) {
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	home := filepath.Join(cache, fmt.Sprintf("postgres-%s-%s-%s", downloadVersion, runtime.GOOS, runtime.GOARCH))
	bin := filepath.Join(home, "bin")
	if hasServer(bin) {
		return bin, nil
	}
	opts.progress(fmt.Sprintf("downloading Postgres %s into %s", downloadVersion, cache))

	staging := filepath.Join(cache, "partial-"+rand.Text())
	fetched := make(chan error, 1)
	go func() {
		err := fetch(staging, home)
		fetched <- errors.Join(err, os.RemoveAll(staging))
	}()
	select {
	case err := <-fetched:
		return bin, err
	case <-ctx.Done():
		// The library cannot be cancelled. It downloads into memory, which is
		// safe to walk away from. Once it writes files it is seconds from done.
		if _, err := os.Stat(staging); err == nil {
			return "", errors.Join(ctx.Err(), <-fetched)
		}
		return "", ctx.Err()
	}
}

func cacheDir() (string, error) {
	if dir := os.Getenv(EnvCache); dir != "" {
		return filepath.Abs(dir)
	}
	if os.Geteuid() == 0 {
		return "/var/cache/semel", nil // The server's account cannot enter root's home.
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w; set %s", err, EnvCache)
	}
	return filepath.Join(dir, "semel"), nil
}

// fetch unpacks the binaries under staging and renames them to home, so that no
// process ever sees half of them.
//
// We run the server ourselves, since the library's cannot run as root, crash, or
// end with its parent. It has no call that only downloads, so it is given an
// encoding that initdb, its next step, refuses.
func fetch(staging, home string) error {
	unpacked, scratch := filepath.Join(staging, "postgres"), filepath.Join(staging, "scratch")
	config := embeddedpostgres.DefaultConfig().Version(downloadVersion).Port(0).Logger(io.Discard).
		CachePath(staging).BinariesPath(unpacked).RuntimePath(scratch).Encoding("none")
	if mirror := os.Getenv(EnvMirror); mirror != "" {
		config = config.BinaryRepositoryURL(strings.TrimSuffix(mirror, "/"))
	}
	err := embeddedpostgres.NewDatabase(config).Start()
	// The scratch directory is made once everything has been unpacked.
	if _, missing := os.Stat(scratch); missing != nil {
		return err
	}
	if !hasServer(filepath.Join(unpacked, "bin")) {
		return errors.New("the archive does not hold initdb and postgres")
	}
	// Another process may have been quicker.
	if err := os.Rename(unpacked, home); err != nil && !hasServer(filepath.Join(home, "bin")) {
		return fmt.Errorf("%w; remove %s", err, home)
	}
	return nil
}
