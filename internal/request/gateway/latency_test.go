package gateway_test

import (
	"net/http"
	"os/exec"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/internal/testing/testenv"
)

// BenchmarkLatency times one call at a time to a tool that does nothing.
func BenchmarkLatency(b *testing.B) {
	for _, w := range twoWires {
		r := newRig(b, w, "")
		if durable := testenv.Value[string](r.env, `SELECT current_setting('fsync') || current_setting('synchronous_commit')`); durable != "onon" {
			b.Fatal("commits are not durable, so the figures would flatter the gateway")
		}
		direct, guarded := r.connectDirectly(), r.connect()
		b.Run(w.transport+"/direct", func(b *testing.B) { timeCalls(b, direct, "write") })
		b.Run(w.transport+"/read", func(b *testing.B) { timeCalls(b, guarded, "zread") })
		b.Run(w.transport+"/write", func(b *testing.B) { timeCalls(b, guarded, "write") })
	}
}

func (r *rig) connectDirectly() *client {
	var transport mcp.Transport = &mcp.CommandTransport{Command: exec.Command(testenv.Build(r.t, "./testdata/bridge"), r.address, "quiet")}
	if r.transport == "http" {
		transport = &mcp.StreamableClientTransport{Endpoint: r.address, HTTPClient: &http.Client{Transport: bearer("")}}
	}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "client"}, nil).
		Connect(r.t.Context(), transport, &mcp.ClientSessionOptions{ProtocolVersion: r.revision})
	must(r.t, err)
	r.t.Cleanup(func() { _ = session.Close() })
	return &client{ClientSession: session, r: r}
}

func timeCalls(b *testing.B, c *client, tool string) {
	var took []time.Duration
	for b.Loop() {
		start := time.Now()
		if got := c.call(tool, arguments{What: strconv.Itoa(len(took))}); got.problem != "" || got.replayed {
			b.Fatalf("got %+v", got)
		}
		took = append(took, time.Since(start))
	}
	slices.Sort(took)
	b.ReportMetric(took[len(took)/2].Seconds()*1000, "median-ms")
	b.ReportMetric(took[len(took)*99/100].Seconds()*1000, "p99-ms")
}
