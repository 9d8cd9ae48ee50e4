//go:build !linux

package gateway

import "syscall"

func boundToGateway() *syscall.SysProcAttr { return nil }
