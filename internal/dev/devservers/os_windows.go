package devservers

import "syscall"

// account is who runs the server: on Windows, always the current user.
type account struct{}

func serverAccount() (account, error)    { return account{}, nil }
func (account) own(string) error         { return nil }
func (account) checkAccess(string) error { return nil }

// processAttributes keeps Ctrl-C from the child.
func (account) processAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

// requestStop goes through pg_ctl, which knows how Postgres imitates signals.
func (l *local) requestStop(mode string) {
	if l.command("pg_ctl", "stop", "--no-wait", "-D", l.data(), "-m", mode).Run() != nil {
		l.server.interrupt()
	}
}

func (c *child) interrupt() { _ = c.process.Kill() }

func (c *child) kill() {
	c.interrupt()
	<-c.done
}

func startReaper(string, bool) (release func()) { return func() {} }
