//go:build unix && !linux

package devservers

import "syscall"

// quitWithParent leaves it to the reaper: there is no parent-death signal here.
func quitWithParent(*syscall.SysProcAttr) {}
