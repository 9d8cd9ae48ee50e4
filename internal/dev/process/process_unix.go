//go:build unix

package process

import "syscall"

const terminate = syscall.SIGTERM

// User is an account of the system.
type User = syscall.Credential

// signalGroup also reaches the process's children. It can fail only if all have exited.
func (p *Process) signalGroup(signal syscall.Signal) { _ = syscall.Kill(-p.PID(), signal) }

// Freeze suspends the process with SIGSTOP. Its connections stay open.
func (p *Process) Freeze() error { return p.Signal(syscall.SIGSTOP) }

// Thaw lets a frozen process go on.
func (p *Process) Thaw() error { return p.Signal(syscall.SIGCONT) }
