//go:build unix

package process

import "syscall"

const terminate = syscall.SIGTERM

// Freeze suspends the process with SIGSTOP. Its connections stay open.
func (p *Process) Freeze() error { return p.Signal(syscall.SIGSTOP) }

// Thaw lets a frozen process go on.
func (p *Process) Thaw() error { return p.Signal(syscall.SIGCONT) }
