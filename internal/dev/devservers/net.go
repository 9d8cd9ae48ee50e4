package devservers

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"time"
)

const (
	loopback = "127.0.0.1"

	// startTimeout bounds every wait for a server, on a busy machine too.
	startTimeout = 2 * time.Minute
	// portTries is how often a start is repeated when another process takes
	// the chosen port first.
	portTries = 5
	// reservedFor is longer than a test uses a port.
	reservedFor = 3 * time.Minute
)

var errPortTaken = errors.New("the port is in use")

func address(port int) string {
	return net.JoinHostPort(loopback, strconv.Itoa(port))
}

// FreePort returns a loopback port that nothing listens on. It lies below the
// range that systems give to outgoing connections, so that a client cannot
// occupy it while its server is down, and it is reserved against other callers.
func FreePort() (port int, err error) {
	for range 100 {
		port = 10000 + rand.IntN(22000)
		if err = reserve(port); err != nil {
			continue
		}
		if err = checkPort(port); err == nil {
			return port, nil
		}
	}
	return 0, fmt.Errorf("find a free port: %w", err)
}

// reserve holds the UDP port of the same number, which the server does not need. Without
// it a test, in any process, could be given the port of one that has stopped its server.
func reserve(port int) error {
	held, err := net.ListenPacket("udp", address(port))
	if err == nil {
		time.AfterFunc(reservedFor, func() { _ = held.Close() })
	}
	return err
}

func checkPort(port int) error {
	if port < 1 || port > 65535 {
		return fmt.Errorf("port %d is not between 1 and 65535", port)
	}
	listener, err := net.Listen("tcp", address(port))
	if err != nil {
		return fmt.Errorf("%w: %w", errPortTaken, err)
	}
	return listener.Close()
}

// onPort calls start with the wanted port, or with a free one if that is zero.
func onPort(wanted int, start func(port int) error) error {
	if wanted != 0 {
		return untilPortIsFree(func() error {
			if err := checkPort(wanted); err != nil {
				return err
			}
			return start(wanted)
		})
	}
	for try := 1; ; try++ {
		port, err := FreePort()
		if err != nil {
			return err
		}
		if err := start(port); !errors.Is(err, errPortTaken) || try == portTries {
			return err
		}
	}
}

// untilPortIsFree gives a fixed port a moment. A listener that we have closed
// lives on in any child of ours that is between fork and exec.
func untilPortIsFree(start func() error) error {
	for try := 1; ; try++ {
		if err := start(); !errors.Is(err, errPortTaken) || try == portTries {
			return err
		}
		time.Sleep(time.Duration(try) * 50 * time.Millisecond)
	}
}

// waitFor polls check until it reports done, and returns the error that came
// with that. An error without done is kept to explain a timeout.
func waitFor(ctx context.Context, what string, check func(context.Context) (done bool, err error)) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	var last error
	for {
		done, err := check(ctx)
		if done {
			return err
		}
		if ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", what, errors.Join(ctx.Err(), last))
		case <-time.After(10 * time.Millisecond):
		}
	}
}
