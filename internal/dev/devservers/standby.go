package devservers

import (
	"context"
	"fmt"
	"strconv"

	"github.com/semel/semel/internal/dev/process"
)

// StartStandby starts a copy of the server and makes it the synchronous
// standby: from then on a commit waits for it, for ever if it is down. It needs
// installed binaries. The caller closes both servers.
func (p *Postgres) StartStandby(ctx context.Context) (*Postgres, error) {
	primary, ok := p.backend.(*local)
	if !ok || p.source != SourceInstalled {
		return nil, fmt.Errorf("start a standby (%s): %w", p.source, ErrUnsupported)
	}
	opts := primary.opts
	opts.Port, opts.Dir = 0, ""
	l, err := newLocal(primary.bin, opts, primary.password)
	if err != nil {
		return nil, fmt.Errorf("start a standby: %w", err)
	}
	var name string
	err = l.open(ctx, func(ctx context.Context) error {
		name = "standby_" + strconv.Itoa(l.port)
		_, err := process.Run(ctx, l.command("pg_basebackup", "-D", l.data(), "-d", p.url+"&application_name="+name,
			"--write-recovery-conf", "--checkpoint=fast", "--no-sync"))
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("start a standby: %w", err)
	}

	// Streaming first: after a failure up to here the primary waits for nobody.
	await := func(condition string) error {
		return waitFor(ctx, "the standby", func(ctx context.Context) (bool, error) {
			return holds(ctx, p.url, `SELECT EXISTS (SELECT FROM pg_stat_replication
				WHERE application_name = $1 AND `+condition+`)`, name)
		})
	}
	if err = await("state = 'streaming'"); err == nil {
		if err = p.setSynchronous(ctx, name); err == nil {
			err = await("sync_state = 'sync'")
		}
	}
	if err != nil {
		_ = l.close()
		return nil, fmt.Errorf("start a standby: %w", err)
	}
	return newPostgres(p.source, l), nil
}

// Promote turns a standby into a primary that has no standby of its own.
func (p *Postgres) Promote(ctx context.Context) error {
	return p.whileOpen("promote", func() error {
		// The copy has inherited the name of any earlier standby.
		if err := p.setSynchronous(ctx, ""); err != nil {
			return err
		}
		if err := execute(ctx, p.url, "SELECT pg_promote(wait => false)"); err != nil {
			return err
		}
		return waitFor(ctx, "the promotion", func(ctx context.Context) (bool, error) {
			return holds(ctx, p.url, "SELECT NOT pg_is_in_recovery()")
		})
	})
}

// setSynchronous names the standby that commits wait for; none if it is empty.
func (p *Postgres) setSynchronous(ctx context.Context, name string) error {
	return execute(ctx, p.url, "ALTER SYSTEM SET synchronous_standby_names = '"+name+"'", "SELECT pg_reload_conf()")
}
