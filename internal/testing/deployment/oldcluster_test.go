//go:build deployment && unix

package deployment_test

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/kit/probe"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// Releases differ in which conditions of a publish a cluster checks before it replicates
// the message, and a relay's probes are such publishes.

// In 2.10.24 to 2.10.29, a race at the start leaves a node now and then unable to send to its peers.
var clusterVersion = flag.String("cluster", "2.10.22", "the release of NATS that the tests of an old cluster run")

type node struct {
	*process.Process
	url string
}

// freeze returns once the node has stopped.
func (n *node) freeze() error {
	if err := n.Freeze(); err != nil {
		return err
	}
	_, err := syscall.Wait4(n.PID(), nil, syscall.WUNTRACED, nil)
	return err
}

// oldCluster is a rig whose stream has a replica on each of three nodes.
type oldCluster struct {
	*relaytest.Rig
	t     *testing.T
	nodes map[string]*node
}

func loopbackURL(port int) string { return fmt.Sprintf("nats://127.0.0.1:%d", port) }

// startOldCluster also makes the test parallel.
func startOldCluster(t *testing.T) *oldCluster {
	t.Parallel()
	program := buildNATS(t, *clusterVersion)
	c := &oldCluster{Rig: relaytest.On(t, testenv.NewMigrated(t)), t: t, nodes: map[string]*node{}}
	var routes, urls []string
	for range 3 {
		routes = append(routes, loopbackURL(freePort(t)))
	}
	for i, route := range routes {
		name, port := fmt.Sprintf("node-%d", i), freePort(t)
		options := natsOptions(program, newStore(t, c.Env), port, "-n", name, "-cluster_name", "old", "-cluster", route, "-routes", strings.Join(routes, ","))
		c.nodes[name] = &node{testenv.Start(t, options), loopbackURL(port)}
		urls = append(urls, loopbackURL(port))
	}
	c.Conn, c.JS = testenv.Connect(t, strings.Join(urls, ","), nats.RetryOnFailedConnect(true))
	config := relaytest.Events()
	config.Replicas = len(c.nodes)
	testenv.Eventually(t, "the cluster to take a stream", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := c.JS.CreateStream(ctx, config)
		return err == nil
	})
	return c
}

// replicas waits until the stream has a leader, and both other nodes have caught up with it.
func (c *oldCluster) replicas() (leader *node, followers []*node) {
	var info *jetstream.ClusterInfo
	testenv.Eventually(c.t, "the replicas to be current", func() bool {
		stream, err := c.JS.Stream(c.t.Context(), relaytest.Stream)
		if err != nil {
			return false
		}
		info = stream.CachedInfo().Cluster
		return info.Leader != "" && len(info.Replicas) == 2 && !slices.ContainsFunc(info.Replicas, func(p *jetstream.PeerInfo) bool { return !p.Current })
	})
	return c.nodes[info.Leader], []*node{c.nodes[info.Replicas[0].Name], c.nodes[info.Replicas[1].Name]}
}

func TestDoubtIsResolvedWhenAnOldClusterLosesItsLeader(t *testing.T) {
	c := startOldCluster(t)
	keys := relaytest.Keys("k", 100)
	c.Enqueue(relaytest.Subject, keys, outbox.OrderingKey("a"))
	c.Crash(probe.AfterPublish, "k-9")
	c.OutlastWindow()
	leader, _ := c.replicas()
	leader.Kill()
	c.Relay(outbox.RelayConfig{})
	c.WantOnce(keys...)
	c.WantUnverified(0)
}

func TestCopyThatWaitsForAnOldClustersQuorumIsNotPublishedAgain(t *testing.T) {
	c := startOldCluster(t)
	leader, followers := c.replicas()
	c.Conn, c.JS = testenv.Connect(t, leader.url)
	freeze := sync.OnceFunc(func() {
		for _, follower := range followers {
			if err := follower.freeze(); err != nil {
				t.Error(err)
			}
		}
	})
	c.Enqueue(relaytest.Subject, []string{"k"})
	c.Go(probe.With(t.Context(), func(e probe.Event) {
		if e.Step == probe.BeforePublish {
			freeze()
		}
	}), c.NewRelay(outbox.RelayConfig{Lease: time.Second}).Run)
	testenv.Eventually(t, "the relay to fail twice", func() bool { return c.Count(`SELECT count(*) FROM semel.relay_outbox WHERE failures >= 2`) == 1 })
	for _, follower := range followers {
		must(t, follower.Thaw())
	}
	c.Drained()
	c.replicas()
	c.WantOnce("k")
}

// The leader remembers the id of a message that it refused, and calls the next try a duplicate.
func TestMessageThatAnOldClusterRefusedIsNotTakenForSent(t *testing.T) {
	c := startOldCluster(t)
	c.replicas()
	config := relaytest.Events()
	config.Replicas, config.Duplicates = len(c.nodes), 4*time.Second
	config.Discard, config.MaxMsgs = jetstream.DiscardNew, 1
	c.StreamWith(config)
	c.Enqueue(relaytest.Subject, []string{"first", "k"}, outbox.OrderingKey("a"))
	c.Relay(outbox.RelayConfig{})
	testenv.Eventually(t, "the relay to try again", func() bool {
		return c.Count(`SELECT count(*) FROM semel.relay_outbox WHERE key = 'k' AND failures < 2`) == 0
	})
	config.MaxMsgs = -1
	c.StreamWith(config)
	c.WantOnce("first", "k")
	c.WantUnverified(0)
}
