package process

import (
	"errors"
	"syscall"
)

const terminate = syscall.SIGKILL

// User has no effect on Windows.
type User struct{}

func (p *Process) signalGroup(syscall.Signal) { _ = p.cmd.Process.Kill() }

func attributes(*User, syscall.Signal) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

// Freeze is not possible on Windows.
func (p *Process) Freeze() error { return errors.ErrUnsupported }

// Thaw is not possible on Windows.
func (p *Process) Thaw() error { return errors.ErrUnsupported }
