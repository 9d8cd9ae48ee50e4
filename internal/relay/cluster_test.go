package relay_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

func TestDoubtIsResolvedWhenAClusterLosesItsLeader(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	cluster, err := devservers.StartCluster(ctx)
	check(t, err)
	t.Cleanup(func() { check(t, cluster.Close()) })
	r := relaytest.On(t, testenv.New(t))
	r.Conn, r.JS = testenv.Connect(t, cluster.URL())
	config := relaytest.Events()
	config.Replicas, config.AllowDirect = 3, true
	r.StreamWith(config)

	keys := relaytest.Keys("k", 100)
	r.Enqueue(subject, keys, outbox.OrderingKey("a"))
	r.Crash(probe.AfterPublish, "k-9")
	fill(t, r, 300)
	r.OutlastWindow()
	check(t, cluster.WaitCurrent(ctx, relaytest.Stream))
	leader, err := cluster.Leader(ctx, relaytest.Stream)
	check(t, err)
	leader.Stop()
	r.Relay(outbox.RelayConfig{}) // It starts while there is no leader.
	r.Drained()

	config.AllowDirect = false // So that the test, too, reads from the leader.
	testenv.Eventually(t, "the cluster to take an update", func() bool {
		_, err := r.JS.UpdateStream(ctx, config)
		return err == nil
	})
	if got := r.Stored(); !slices.Equal(got, keys) {
		t.Errorf("stored %v", got)
	}
	r.WantUnverified(0)
}

func TestRelayReachesADiscoveredServerWithTheCredentialsOfTheURL(t *testing.T) {
	t.Parallel()
	route, err := devservers.FreePort()
	check(t, err)
	join := func(port int) devservers.NATSOptions {
		return devservers.NATSOptions{User: "app", Password: "secret", Configure: func(o *server.Options) {
			o.JetStream, o.Cluster = false, server.ClusterOpts{Name: "pair", Host: "127.0.0.1", Port: port}
			o.Routes = server.RoutesFromStr(fmt.Sprintf("nats://127.0.0.1:%d", route))
		}}
	}
	r := relaytest.On(t, testenv.New(t, func(o *devservers.Options) { o.NATS = join(route) }))
	second, err := devservers.StartNATS(join(server.RANDOM_PORT))
	check(t, err)
	t.Cleanup(func() { check(t, second.Close()) })
	testenv.Eventually(t, "the client to hear of the second server", func() bool { return len(r.Conn.DiscoveredServers()) > 0 })
	r.NATS.Stop()

	r.Enqueue(subject, []string{"k"})
	r.Relay(outbox.RelayConfig{})
	r.Stuck("k", "no_answer") // The pair has no JetStream, which only a relay that is connected can find.
}

func TestOldServerIsRefused(t *testing.T) {
	t.Parallel()
	for version, refused := range map[string]bool{"1.4.1": true, "2.9.25": true, "2.10.0": false, "2.15.3-beta": false, "3.0.0": false, "": false} {
		if err := broker.CheckVersion(version); (err != nil) != refused {
			t.Errorf("version %q: %v", version, err)
		}
	}
}
