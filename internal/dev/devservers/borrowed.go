package devservers

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"
)

// borrowed is somebody else's server. Only databases made here are used on it.
type borrowed struct {
	server  string
	private string

	mu    sync.Mutex
	drops map[string]func() error // by URL, for the databases that still exist
}

func borrow(ctx context.Context, server string) (backend, error) {
	b := &borrowed{server: server, drops: map[string]func() error{}}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	var err error
	b.private, _, err = b.createDatabase(ctx, emptyTemplate)
	const insufficientPrivilege = "42501"
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == insufficientPrivilege {
		// A private schema would not do. Semel names its own schema in its SQL,
		// so it would meet the user's Semel tables whatever the search path.
		return nil, fmt.Errorf("%w; allow it with ALTER ROLE ... CREATEDB, or unset %s", err, EnvURL)
	}
	if err != nil {
		return nil, err
	}
	return b, nil
}

func (b *borrowed) createDatabase(ctx context.Context, template string) (string, func() error, error) {
	url, drop, err := createDatabase(ctx, b.server, template, false)
	if err != nil {
		return "", nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.drops[url] = drop
	return url, func() error {
		if err := drop(); err != nil {
			return err
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.drops, url)
		return nil
	}, nil
}

func (b *borrowed) url() string                 { return b.private }
func (b *borrowed) start(context.Context) error { return nil }
func (b *borrowed) crash() error                { return ErrUnsupported }

func (b *borrowed) close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	var errs []error
	for _, drop := range b.drops {
		errs = append(errs, drop())
	}
	return errors.Join(errs...)
}
