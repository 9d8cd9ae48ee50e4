//go:build !linux

package devservers

func memoryDirs() []string { return nil }
