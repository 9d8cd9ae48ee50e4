package gateway

import "syscall"

// boundToGateway makes the server die with the gateway, whose place it has for a client that kills it.
func boundToGateway() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
