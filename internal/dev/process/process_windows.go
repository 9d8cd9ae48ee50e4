package process

import (
	"errors"
	"syscall"
)

const terminate = syscall.SIGKILL

func attributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

// Freeze is not possible on Windows.
func (p *Process) Freeze() error { return errors.ErrUnsupported }

// Thaw is not possible on Windows.
func (p *Process) Thaw() error { return errors.ErrUnsupported }
