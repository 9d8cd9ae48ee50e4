//go:build deployment

package release_test

import (
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/relaytest"
	"github.com/semel/semel/internal/testing/testenv"
)

// relayBundle has the release's relay finish what a dead worker of this one has left.
func relayBundle(t *testing.T, old programs) {
	r := relaytest.New(t)
	keys := relaytest.Keys("k", 30)
	r.LeaveBundle(keys, 12, 0)
	r.OutlastWindow()
	testenv.Start(t, process.Options{Path: old.path("semel"), Args: []string{"relay"}, Env: r.Environ()})
	r.Drained()
	r.WantOnce(keys...)
	r.WantUnverified(0)
}
