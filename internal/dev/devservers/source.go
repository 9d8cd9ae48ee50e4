package devservers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
)

// Source is a way to get a Postgres.
type Source string

// The sources, in the order in which they are tried.
const (
	SourceURL       Source = "url"
	SourceInstalled Source = "installed"
	SourceDocker    Source = "docker"
	SourceDownload  Source = "download"
)

// The environment variables that StartPostgres reads. DATABASE_URL is not
// among them, since it often names data that matters.
const (
	EnvSource = "SEMEL_POSTGRES_SOURCE" // forces one Source
	EnvURL    = "SEMEL_POSTGRES_URL"    // a running server
	EnvBin    = "SEMEL_POSTGRES_BIN"    // the directory of initdb and postgres
	EnvImage  = "SEMEL_POSTGRES_IMAGE"  // the Docker image
	EnvMirror = "SEMEL_POSTGRES_MIRROR" // the Maven repository to download from
	EnvCache  = "SEMEL_POSTGRES_CACHE"  // where the download is kept
)

const installAdvice = `Any one of these is enough:
  install Postgres:  apt install postgresql | dnf install postgresql-server | brew install postgresql@17
  start Docker
  set ` + EnvURL + ` to a server on which a scratch database may be created`

// StartPostgres gets a Postgres from the first source that works. ctx bounds
// the start only: the server runs until Close. After an error nothing is left
// running.
func StartPostgres(ctx context.Context, opts PostgresOptions) (*Postgres, error) {
	opts.URL = cmp.Or(opts.URL, os.Getenv(EnvURL))
	sources, err := opts.sources()
	if err != nil {
		return nil, err
	}
	var failures []error
	for _, source := range sources {
		b, err := source.start(ctx, opts)
		switch {
		case err == nil:
			return newPostgres(source, b), nil
		case ctx.Err() != nil:
			return nil, fmt.Errorf("start Postgres: %w", ctx.Err())
		case source == SourceURL, errors.Is(err, errPortTaken), errors.Is(err, errBadDir):
			// Another source would hide the mistake, or fail in the same way.
			return nil, fmt.Errorf("start Postgres (%s): %w", source, err)
		}
		failures = append(failures, fmt.Errorf("  %s: %w", source, err))
	}
	return nil, fmt.Errorf("no Postgres could be started:\n%w\n%s", errors.Join(failures...), installAdvice)
}

func (o PostgresOptions) sources() ([]Source, error) {
	own := []Source{SourceInstalled, SourceDocker, SourceDownload}
	forced := cmp.Or(o.Source, Source(os.Getenv(EnvSource)))
	switch {
	case slices.Contains(own, forced):
		return []Source{forced}, nil
	case forced != "" && forced != SourceURL:
		return nil, fmt.Errorf("unknown source of Postgres %q: %s takes url, installed, docker or download", forced, EnvSource)
	case o.Own, forced == "" && o.URL == "":
		return own, nil
	case o.URL == "":
		return nil, fmt.Errorf("the source of Postgres is url, but %s is not set", EnvURL)
	default:
		return []Source{SourceURL}, nil
	}
}

func (s Source) start(ctx context.Context, opts PostgresOptions) (backend, error) {
	var bin string
	var err error
	switch s {
	case SourceURL:
		return borrow(ctx, opts.URL)
	case SourceDocker:
		return startDocker(ctx, opts)
	case SourceInstalled:
		bin, err = findBinaries(ctx)
	case SourceDownload:
		bin, err = downloadBinaries(ctx, opts)
	}
	if err != nil {
		return nil, err
	}
	return startLocal(ctx, bin, opts)
}
