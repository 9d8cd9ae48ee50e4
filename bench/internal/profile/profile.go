// Package profile takes the CPU profiles of the benchmark's programs.
package profile

import (
	"errors"
	"os"
	"runtime/pprof"
)

// While calls run, and writes its CPU profile to the file at path, unless that is empty.
func While(path string, run func() error) (err error) {
	if path == "" {
		return run()
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if err := pprof.StartCPUProfile(file); err != nil {
		return err
	}
	defer pprof.StopCPUProfile()
	return run()
}
