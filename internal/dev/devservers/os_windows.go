package devservers

import (
	"context"

	"github.com/semel/semel/internal/dev/process"
)

// On Windows the server always runs as the current user.

func serverAccount() (account, error)    { return account{}, nil }
func (account) own(string) error         { return nil }
func (account) checkAccess(string) error { return nil }

// requestStop goes through pg_ctl, which knows how Postgres imitates signals.
func (l *local) requestStop(mode string) {
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	if _, err := process.Run(ctx, l.command("pg_ctl", "stop", "--no-wait", "-D", l.data(), "-m", mode)); err != nil {
		l.server.Kill()
	}
}

func startReaper(string, bool) (release func()) { return func() {} }
