// Package testenv gives Semel's own tests real, private servers. A package that
// uses it needs:
//
//	func TestMain(m *testing.M) { testenv.Main(m) }
package testenv

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/semel/semel/internal/dev/devservers"
)

// shared is what the tests of one binary have in common. It is global because
// TestMain has no other way to hand anything to them.
var shared struct {
	postgres func() (*devservers.Postgres, error) // nil without Main
	// template gives the name of a database on it that has Semel's tables.
	template func() (string, error)

	mu        sync.Mutex
	programs  map[string]string // by package
	buildDirs []string
}

// leastParallel is how many tests run at once on a small machine. They spend much of
// their time waiting for leases and timers.
const leastParallel = 4

// Main runs the tests and exits. They share one Postgres, started when the first
// of them needs it. A goroutine that outlives them fails the run, unless one of
// the options excuses it.
func Main(m *testing.M, leaks ...goleak.Option) { run(m.Run, leaks) }

// MainForSemeltest is Main for tests that use package semeltest. That gets its databases
// from the shared Postgres too, where it would start a server for each test.
func MainForSemeltest(m *testing.M) {
	run(func() int {
		flag.Parse()
		postgres, err := shared.postgres()
		if err == nil {
			err = os.Setenv(devservers.EnvURL, postgres.URL())
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, "testenv:", err)
			return 1
		}
		return m.Run()
	}, nil)
}

func run(tests func() (code int), leaks []goleak.Option) {
	var postgres *devservers.Postgres
	shared.postgres = sync.OnceValues(func() (_ *devservers.Postgres, err error) {
		postgres, err = devservers.StartPostgres(context.Background(), apply(nil).Postgres)
		return postgres, err
	})
	shared.template = sync.OnceValues(makeTemplate)
	shared.programs = map[string]string{}
	if parallel := flag.Lookup("test.parallel"); parallel.Value.String() == parallel.DefValue && runtime.GOMAXPROCS(0) < leastParallel {
		_ = parallel.Value.Set(strconv.Itoa(leastParallel)) // The command line is parsed later, and wins.
	}

	code := tests()

	var errs []error
	if postgres != nil {
		errs = append(errs, postgres.Close())
	}
	for _, dir := range shared.buildDirs {
		errs = append(errs, os.RemoveAll(dir))
	}
	if code == 0 {
		errs = append(errs, findLeaks(leaks))
	}
	if err := errors.Join(errs...); err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		code = 1
	}
	os.Exit(code)
}

// findLeaks asks several times, since goleak itself waits under half a second
// for goroutines that are on their way out.
func findLeaks(options []goleak.Option) (err error) {
	options = append(options,
		// testcontainers stays connected to its reaper until the process ends.
		goleak.IgnoreAnyFunction("github.com/testcontainers/testcontainers-go.(*Reaper).connect.func1"))
	for range 40 {
		if err = goleak.Find(options...); err == nil {
			break
		}
	}
	return err
}

func needMain(t testing.TB) {
	t.Helper()
	if shared.postgres == nil {
		t.Fatal("this package needs: func TestMain(m *testing.M) { testenv.Main(m) }")
	}
}
