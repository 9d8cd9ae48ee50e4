package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/wirefault"
)

const (
	nodeCount = 3
	loopback  = "127.0.0.1"
)

type nodeSettings struct {
	Name, Store, Log                   string
	ClientPort, RoutePort, MonitorPort int
	// Routes are the proxies that lead to the other nodes.
	Routes []string
	// Advertise is the address that the other nodes are told. It leads nowhere,
	// so that they cannot go round the proxies.
	Advertise string
}

func serveNode(ctx context.Context, s nodeSettings) error {
	running, err := devservers.StartNATS(devservers.NATSOptions{Port: s.ClientPort, Dir: s.Store, Configure: func(opts *server.Options) {
		opts.ServerName, opts.HTTPHost, opts.HTTPPort = s.Name, loopback, s.MonitorPort
		opts.JetStreamLimits.MaxBatchTimeout = batchTimeout
		opts.LogFile, opts.Logtime = s.Log, true
		opts.Cluster = server.ClusterOpts{Name: "torture", Host: loopback, Port: s.RoutePort, Advertise: s.Advertise, NoAdvertise: true}
		for _, route := range s.Routes {
			opts.Routes = append(opts.Routes, &url.URL{Scheme: "nats", Host: route})
		}
	}})
	if err != nil {
		return err
	}
	running.Server().ConfigureLogger()
	<-ctx.Done()
	return running.Close()
}

// cluster is three NATS servers, each in a process of its own, with a proxy on
// every route between them.
type cluster struct {
	dir     string
	nodes   []*node
	proxies []*wirefault.Proxy
}

// node is the place of one server, which is started again on the same ports and store.
type node struct {
	nodeSettings
	process *process.Process
	// routes carry all that it says to the other nodes and hears from them.
	routes []*wirefault.Proxy
}

func address(port int) string { return loopback + ":" + strconv.Itoa(port) }

func (n *node) url() string { return "nats://" + address(n.ClientPort) }

// start leaves a cluster to close even with an error.
func (c *cluster) start(logs string) (err error) {
	if c.dir, err = os.MkdirTemp("", "semel-nats-"); err != nil {
		return err
	}
	ports, err := freePorts(3 * nodeCount)
	if err != nil {
		return err
	}
	for own := range slices.Chunk(ports, 3) {
		name := "node-" + strconv.Itoa(len(c.nodes)+1)
		c.nodes = append(c.nodes, &node{nodeSettings: nodeSettings{
			Name: name, Store: filepath.Join(c.dir, name), Log: filepath.Join(logs, name+".log"),
			ClientPort: own[0], RoutePort: own[1], MonitorPort: own[2],
		}})
	}
	for _, from := range c.nodes {
		for _, to := range c.nodes {
			proxy, err := wirefault.Start(address(to.RoutePort))
			if err != nil {
				return err
			}
			c.proxies = append(c.proxies, proxy)
			if from == to {
				proxy.Cut()
				from.Advertise = proxy.Addr()
				continue
			}
			from.Routes = append(from.Routes, proxy.Addr())
			from.routes, to.routes = append(from.routes, proxy), append(to.routes, proxy)
		}
	}
	return c.each((*node).start)
}

func freePorts(count int) (ports []int, err error) {
	for len(ports) < count {
		port, err := devservers.FreePort()
		if err != nil {
			return nil, err
		}
		if !slices.Contains(ports, port) {
			ports = append(ports, port)
		}
	}
	return ports, nil
}

func (c *cluster) each(do func(*node) error) (err error) {
	for _, n := range c.nodes {
		err = errors.Join(err, do(n))
	}
	return err
}

// url lists the nodes, in the form that nats.Connect takes.
func (c *cluster) url(except ...*node) string {
	var urls []string
	for _, n := range c.nodes {
		if !slices.Contains(except, n) {
			urls = append(urls, n.url())
		}
	}
	return strings.Join(urls, ",")
}

func (n *node) start() (err error) {
	// A data race in the broker is not Semel's to answer for.
	n.process, err = startChild(nodeVariable, n.nodeSettings, nil, "exitcode=0")
	return err
}

func (n *node) kill() error {
	if n.process != nil {
		n.process.Kill()
	}
	return nil
}

// awaitHealth returns when every node has caught up with all streams and
// durables, after which another can be lost.
func (c *cluster) awaitHealth(ctx context.Context) error {
	for _, n := range c.nodes {
		err := await(ctx, n.Name+" to be healthy", func(ctx context.Context) (bool, error) {
			err := n.health(ctx)
			return err == nil || n.process.Exited(), err
		})
		if err != nil {
			return err
		}
		if err := n.process.Alive(); err != nil {
			return fmt.Errorf("%s: %w", n.Name, err)
		}
	}
	return nil
}

func (n *node) health(ctx context.Context) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address(n.MonitorPort)+"/healthz", nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return errors.New(string(body))
	}
	return err
}

// leader waits until a stream is led by a node that is not among the lost.
func (c *cluster) leader(ctx context.Context, stream string, lost ...*node) (leader *node, err error) {
	js, err := connect(c.url(lost...))
	if err != nil {
		return nil, err
	}
	defer js.Conn().Close()
	err = await(ctx, "a leader of stream "+stream, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, electionWait/6)
		defer cancel()
		found, err := js.Stream(ctx, stream)
		if err != nil {
			return false, err
		}
		for _, n := range c.nodes {
			if n.Name == found.CachedInfo().Cluster.Leader && !slices.Contains(lost, n) {
				leader = n
			}
		}
		return leader != nil, nil
	})
	return leader, err
}

func (c *cluster) close() error {
	err := c.each((*node).kill)
	for _, proxy := range c.proxies {
		proxy.Close()
	}
	return errors.Join(err, os.RemoveAll(c.dir))
}
