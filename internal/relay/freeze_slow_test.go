//go:build unix && (slow || deployment)

package relay_test

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// The relay is stopped after its last check, in the very write that would store the message.
func TestRelayStoppedInMidPublish(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		change     func(*jetstream.StreamConfig)
		stopAt     string
		copies     []string
		unverified int
	}{
		"fenced":                           {change: fenced, stopAt: "Nats-Batch-Commit", copies: []string{"k"}},
		"fenced, stopped before it stages": {change: fenced, stopAt: "Nats-Batch-Id", copies: []string{"k"}},
		"unfenced, so counted":             {change: unchanged, stopAt: jetstream.MsgIDHeader, copies: []string{"k", "k"}, unverified: 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := relaytest.New(t, shortBatchTimeout)
			program := testenv.Build(t, "./testdata/freezer")
			recreate(t, r, c.change)
			r.Enqueue(subject, []string{"k"})
			frozen := testenv.Start(t, process.Options{Path: program, Args: []string{c.stopAt}, Env: r.Environ()})
			testenv.Eventually(t, "the relay to stop", func() bool { return strings.Contains(frozen.Output(), "stopping") })
			r.Relay(outbox.RelayConfig{})
			r.WantOnce("k")
			r.OutlastWindow()

			relay, err := os.FindProcess(frozen.PID())
			check(t, err)
			testenv.Eventually(t, "the late write", func() bool {
				check(t, relay.Signal(syscall.SIGCONT))
				return strings.Contains(frozen.Output(), "written")
			})
			check(t, relay.Signal(syscall.SIGTERM))
			testenv.Wait(t, frozen)
			testenv.Eventually(t, "the copies", func() bool { return len(r.Stored()) >= len(c.copies) })
			r.WantOnce(c.copies...)
			r.WantUnverified(c.unverified)
		})
	}
}
