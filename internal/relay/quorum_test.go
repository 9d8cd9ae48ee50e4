package relay

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

func TestOnlyALeaderThatHasJustHeardFromAMajorityIsBelieved(t *testing.T) {
	near, far, never := &jetstream.PeerInfo{Active: time.Second}, &jetstream.PeerInfo{Active: 4 * time.Second, Current: true}, new(jetstream.PeerInfo)
	for name, c := range map[string]struct {
		others   []*jetstream.PeerInfo
		believed bool
	}{
		"alone":          {nil, true},
		"two of three":   {[]*jetstream.PeerInfo{near, far}, true},
		"one of three":   {[]*jetstream.PeerInfo{far, far}, false},
		"none ever seen": {[]*jetstream.PeerInfo{never, never}, false},
		"one of two":     {[]*jetstream.PeerInfo{far}, false},
		"three of five":  {[]*jetstream.PeerInfo{near, near, far, never}, true},
		"two of five":    {[]*jetstream.PeerInfo{near, far, far, never}, false},
	} {
		info := &jetstream.StreamInfo{Config: jetstream.StreamConfig{Replicas: len(c.others) + 1}, Cluster: &jetstream.ClusterInfo{Leader: "a", Replicas: c.others}}
		if err := checkQuorum(info); (err == nil) != c.believed {
			t.Errorf("%s: %v", name, err)
		}
		if info.Cluster.Leader = ""; len(c.others) > 0 && checkQuorum(info) == nil {
			t.Errorf("%s: a replica is believed while there is no leader", name)
		}
	}
}
