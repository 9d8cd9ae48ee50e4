//go:build deployment

package consumer_test

import (
	"testing"
	"time"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

// It waits out the bound on a round trip to Postgres, which is at least 10 s.
func TestTaskWhoseCommitNeverArrivesIsRunAgain(t *testing.T) {
	r := newRig(t)
	proxy, proxied := r.postgresProxy()
	fault := proxy.HoldCommit(wirefault.Match{Marker: "stranded", Times: 1})
	r.order("o0", "o1", "stranded", "o3")
	r.run(each.handle(r.worker(proxied, leaseOf(time.Second)), place))
	testenv.Receive(t, "the commit is held", fault.Hit())
	r.wantOnce(4)
	wantEqual(t, "late commits", fault.Committed(), 0)
}
