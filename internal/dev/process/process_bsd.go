//go:build unix && !linux

package process

import "syscall"

// attributes has no use for the signal: these systems send none to an orphan.
func attributes(user *User, _ syscall.Signal) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Credential: user}
}
