package process

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
)

// Fleet is processes that run side by side.
type Fleet []*Process

// Alive fails if one of them has exited.
func (f Fleet) Alive() (err error) {
	for _, p := range f {
		err = errors.Join(err, p.Alive())
	}
	return err
}

// Drain drains all of them at the same time.
func (f Fleet) Drain(ctx context.Context) error {
	var draining errgroup.Group
	for _, p := range f {
		draining.Go(func() error { return p.Drain(ctx) })
	}
	return draining.Wait()
}

// Kill kills all of them.
func (f Fleet) Kill() {
	for _, p := range f {
		p.Kill()
	}
}
