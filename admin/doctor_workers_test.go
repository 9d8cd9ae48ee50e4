package admin_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func TestDoctorListsARelayWhileItRuns(t *testing.T) {
	d := newDesk(t)
	listed := func() bool {
		findings, err := d.Doctor(t.Context())
		d.must(err)
		return slices.ContainsFunc(findings, func(f admin.Finding) bool {
			return f.Check == "copy_version" && f.About == "relays" && strings.Contains(f.Message, fmt.Sprintf("(pid %d)", os.Getpid()))
		})
	}
	relay, err := outbox.NewRelay(outbox.RelayConfig{Pool: d.Pool, JetStream: d.JS, Logger: testenv.Logger(t)})
	d.must(err)
	stop := d.Go(t.Context(), relay.Run)
	testenv.Eventually(t, "the relay to be listed", listed)
	stop()
	if listed() {
		t.Error("a relay that has stopped is still listed")
	}
}
