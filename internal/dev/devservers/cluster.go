package devservers

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats-server/v2/server"
)

const clusterSize = 3

// Cluster is three NATS servers that replicate JetStream. A stream survives the
// loss of one if it is created with three replicas.
type Cluster struct {
	// Nodes can each be stopped and started again.
	Nodes []*NATS
}

// StartCluster starts a cluster for a test, and waits until streams can be created on it.
func StartCluster(ctx context.Context) (*Cluster, error) {
	for try := 1; ; try++ {
		c := &Cluster{}
		err := c.start(ctx)
		if err == nil {
			return c, nil
		}
		if err = errors.Join(err, c.Close()); !errors.Is(err, errPortTaken) || try == portTries {
			return nil, fmt.Errorf("start a NATS cluster: %w", err)
		}
	}
}

func (c *Cluster) start(ctx context.Context) error {
	var ports [clusterSize]int
	for i := range ports {
		var err error
		if ports[i], err = FreePort(); err != nil {
			return err
		}
	}
	for i, port := range ports {
		node, err := StartNATS(NATSOptions{Quick: true, Configure: func(opts *server.Options) {
			opts.ServerName = "node-" + strconv.Itoa(i+1)
			// Unadvertised, so that a client behind a proxy cannot go round it.
			opts.Cluster = server.ClusterOpts{Name: "semel", Host: loopback, Port: port, NoAdvertise: true}
			for _, peer := range ports {
				opts.Routes = append(opts.Routes, &url.URL{Scheme: "nats", Host: address(peer)})
			}
		}})
		if err != nil {
			return err
		}
		c.Nodes = append(c.Nodes, node)
	}
	_, err := c.find(ctx, "the cluster to form", func(s *server.Server) bool {
		return s.JetStreamIsLeader() && len(s.JetStreamClusterPeers()) == clusterSize
	})
	return err
}

// URL lists all nodes, in the form that nats.Connect takes.
func (c *Cluster) URL() string {
	urls := make([]string, len(c.Nodes))
	for i, node := range c.Nodes {
		urls[i] = node.URL()
	}
	return strings.Join(urls, ",")
}

// Leader waits until a running node leads the stream, and returns it.
func (c *Cluster) Leader(ctx context.Context, stream string) (*NATS, error) {
	return c.find(ctx, "a leader of stream "+stream, func(s *server.Server) bool {
		return s.JetStreamIsStreamLeader(server.DEFAULT_GLOBAL_ACCOUNT, stream)
	})
}

// WaitCurrent waits until every running node has caught up with a stream of
// three replicas, after which another node can be stopped.
func (c *Cluster) WaitCurrent(ctx context.Context, stream string) error {
	return waitFor(ctx, "the replicas of stream "+stream, func(context.Context) (bool, error) {
		return !slices.ContainsFunc(c.Nodes, func(node *NATS) bool {
			s := node.Server()
			return s != nil && (!s.JetStreamIsCurrent() || !s.JetStreamIsStreamCurrent(server.DEFAULT_GLOBAL_ACCOUNT, stream))
		}), nil
	})
}

func (c *Cluster) find(ctx context.Context, what string, is func(*server.Server) bool) (found *NATS, err error) {
	err = waitFor(ctx, what, func(context.Context) (bool, error) {
		for _, node := range c.Nodes {
			if s := node.Server(); s != nil && is(s) {
				found = node
			}
		}
		return found != nil, nil
	})
	return found, err
}

// Close stops all nodes and removes their stores.
func (c *Cluster) Close() error {
	var errs []error
	for _, node := range c.Nodes {
		errs = append(errs, node.Close())
	}
	return errors.Join(errs...)
}
