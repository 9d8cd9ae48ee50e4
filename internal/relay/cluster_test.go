package relay_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// onCluster is a rig whose stream has three replicas.
func onCluster(t *testing.T) (*relaytest.Rig, *devservers.Cluster, jetstream.StreamConfig) {
	t.Parallel()
	cluster, err := devservers.StartCluster(t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, cluster.Close()) })
	r := relaytest.On(t, testenv.New(t))
	r.Conn, r.JS = testenv.Connect(t, cluster.URL())
	config := relaytest.Events()
	config.Replicas, config.AllowDirect = 3, true
	r.StreamWith(config)
	return r, cluster, config
}

// wantStoredAtLeader switches direct reads off, so that the test, too, reads from the leader.
func wantStoredAtLeader(t *testing.T, r *relaytest.Rig, config jetstream.StreamConfig, keys ...string) {
	t.Helper()
	config.AllowDirect = false
	testenv.Eventually(t, "the cluster to take an update", func() bool {
		_, err := r.JS.UpdateStream(t.Context(), config)
		return err == nil
	})
	if got := r.Stored(); !slices.Equal(got, keys) {
		t.Errorf("stored %v", got)
	}
}

func TestDoubtIsResolvedWhenAClusterLosesItsLeader(t *testing.T) {
	r, cluster, config := onCluster(t)
	ctx := t.Context()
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
	wantStoredAtLeader(t, r, config, keys...)
	r.WantUnverified(0)
}

// leadAll gives the stream to the node that leads the cluster, which can then answer
// all of a relay's questions by itself.
func leadAll(t *testing.T, r *relaytest.Rig, cluster *devservers.Cluster) (leader *devservers.NATS) {
	t.Helper()
	testenv.Eventually(t, "one node to lead the cluster and the stream", func() bool {
		check(t, cluster.WaitCurrent(t.Context(), relaytest.Stream))
		i := slices.IndexFunc(cluster.Nodes, func(node *devservers.NATS) bool { return node.Server().JetStreamIsLeader() })
		if i < 0 {
			return false
		}
		leader = cluster.Nodes[i]
		if leader.Server().JetStreamIsStreamLeader(server.DEFAULT_GLOBAL_ACCOUNT, relaytest.Stream) {
			return true
		}
		request := fmt.Appendf(nil, `{"placement": {"preferred": %q}}`, leader.Server().Name())
		_, _ = r.Conn.Request("$JS.API.STREAM.LEADER.STEPDOWN."+relaytest.Stream, request, time.Second) // It is asked again.
		return false
	})
	check(t, cluster.WaitCurrent(t.Context(), relaytest.Stream))
	return leader
}

// atLeader is onCluster with the key "first" stored, and connected only to the node that leads all.
func atLeader(t *testing.T) (r *relaytest.Rig, followers []*devservers.NATS, config jetstream.StreamConfig) {
	r, cluster, config := onCluster(t)
	r.Enqueue(subject, []string{"first"}) // So that the replicas have joined.
	stop := r.Go(t.Context(), r.NewRelay(outbox.RelayConfig{}).Run)
	r.Drained()
	stop()
	leader := leadAll(t, r, cluster)
	r.Conn, r.JS = testenv.Connect(t, leader.URL())
	return r, slices.DeleteFunc(slices.Clone(cluster.Nodes), func(node *devservers.NATS) bool { return node == leader }), config
}

// The leader accepts the first copy, and cannot store it until a replica is back.
func TestCopyThatWaitsForAQuorumIsNotPublishedAgain(t *testing.T) {
	r, followers, config := atLeader(t)
	stopFollowers := sync.OnceFunc(func() {
		for _, follower := range followers {
			follower.Stop()
		}
	})
	r.Enqueue(subject, []string{"k"})
	r.Go(probe.With(t.Context(), func(e probe.Event) {
		if e.Step == probe.BeforePublish {
			stopFollowers()
		}
	}), r.NewRelay(outbox.RelayConfig{Lease: time.Second}).Run)
	testenv.Eventually(t, "the relay to fail twice", func() bool { return r.Count(`SELECT count(*) FROM semel.relay_outbox WHERE failures >= 2`) == 1 })
	check(t, followers[0].Start()) // With one, only the leader's log can win.
	r.Drained()
	wantStoredAtLeader(t, r, config, "first", "k")
}

func TestProbesStoreNothingAndLeaveAReplicatedStreamWorking(t *testing.T) {
	r, _, config := onCluster(t)
	ctx := t.Context()
	config.Duplicates, config.AllowRollup = time.Minute, true
	_, err := r.JS.UpdateStream(ctx, config)
	check(t, err)
	msg := nats.Msg{Subject: subject, Header: nats.Header{jetstream.MsgIDHeader: {"id"}}}

	answer, err := broker.Recall(ctx, r.Conn, msg)
	if err != nil || answer.Error == nil {
		t.Fatalf("an unknown id got %+v, %v", answer, err)
	}
	if ack, err := r.JS.PublishMsg(ctx, &msg); err != nil || ack.Duplicate || ack.Sequence != 1 {
		t.Fatalf("the publish after it got %+v, %v", ack, err)
	}
	if answer, err = broker.Recall(ctx, r.Conn, msg); err != nil || !answer.Duplicate || answer.Sequence != 1 {
		t.Errorf("a known id got %+v, %v", answer, err)
	}
	if stream, last, err := broker.Accepted(ctx, r.Conn, subject); err != nil || stream != relaytest.Stream || last != 1 {
		t.Errorf("stream %s has accepted %d messages: %v", stream, last, err)
	}
	if ack, err := r.JS.Publish(ctx, subject, nil); err != nil || ack.Sequence != 2 {
		t.Errorf("the last publish got %+v, %v", ack, err)
	}
}

func TestRelayReachesADiscoveredServerWithTheCredentialsOfTheURL(t *testing.T) {
	t.Parallel()
	route, err := devservers.FreePort()
	check(t, err)
	join := func(port int) devservers.NATSOptions {
		return devservers.NATSOptions{Quick: true, User: "app", Password: "secret", Configure: func(o *server.Options) {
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
