//go:build unix && (slow || deployment)

package relay_test

import (
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func TestRelayKilledInATakeoverLeavesTheDoubtToTheNext(t *testing.T) {
	t.Parallel()
	for name, killAt := range map[string]string{
		"before its probe":                 jetstream.ExpectedLastSeqHeader,
		"between its probe and its search": "STREAM.MSG.GET",
		"after its search":                 `"absent"`, // the payload, in the probe that confirms the stream
	} {
		t.Run(name, func(t *testing.T) {
			r, cluster, config := onCluster(t)
			program := testenv.Build(t, "./testdata/freezer")
			r.Enqueue(subject, []string{"stored", "absent"}, outbox.OrderingKey("a"))
			r.Crash(probe.AfterPublish, "stored")
			r.OutlastWindow()
			env := []string{"DATABASE_URL=" + r.DatabaseURL, "NATS_URL=" + cluster.URL()}
			doomed := testenv.Start(t, process.Options{Path: program, Args: []string{killAt}, Env: env})
			testenv.Eventually(t, "the relay to stop", func() bool { return strings.Contains(doomed.Output(), "stopping") })
			doomed.Kill()

			r.Relay(outbox.RelayConfig{})
			r.Drained()
			wantStoredAtLeader(t, r, config, "stored", "absent")
			r.WantUnverified(0)
		})
	}
}

// The other nodes may have elected another leader, and stored the first copy there.
func TestLeaderThatHasLostTouchProvesNoAbsence(t *testing.T) {
	r, followers, config := atLeader(t)
	stream := events(t, r)
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.BeforePublish, "k")
	for _, follower := range followers {
		follower.Stop()
	}
	testenv.Eventually(t, "the leader to lose touch", func() bool {
		info, err := stream.Info(t.Context())
		heardOf := func(replica *jetstream.PeerInfo) bool { return replica.Active < 3*time.Second }
		return err != nil || info.Cluster.Leader == "" || !slices.ContainsFunc(info.Cluster.Replicas, heardOf)
	})

	var published atomic.Bool
	r.Go(probe.With(t.Context(), func(e probe.Event) {
		if e.Step == probe.BeforePublish {
			published.Store(true)
		}
	}), r.NewRelay(outbox.RelayConfig{Lease: 2 * time.Second}).Run)
	if cause := r.Stuck("k", "no_answer"); published.Load() {
		t.Errorf("the relay believed the leader and published, which failed with %q", cause)
	}
	check(t, followers[0].Start())
	r.Drained()
	wantStoredAtLeader(t, r, config, "first", "k")
}

func TestSearchThatHangsHoldsUpNoDoubtInAnotherStream(t *testing.T) {
	r := relaytest.New(t, relaytest.Denying("$JS.API.STREAM.MSG.GET.SILENT"))
	r.Stream("SILENT", "silent.>")
	_, err := r.JS.Publish(t.Context(), "silent.other", nil) // So that there is something to read.
	check(t, err)
	r.Enqueue("silent.s", []string{"s"})
	r.Enqueue(subject, []string{"k"})
	r.Crash(probe.BeforePublish, "s")

	r.Relay(outbox.RelayConfig{JetStream: r.Limited()})
	r.Sent("k")
	if r.Count(`SELECT failures FROM semel.relay_outbox WHERE key = 's'`) > 0 {
		t.Error("the message was sent only when the search of the other stream had failed")
	}
	r.Stuck("s", "no_answer")
}
