package relay

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/kit/pace"
)

// The leader of a replicated stream goes on answering when it has lost its quorum,
// and what it shows then proves no absence. A copy that it has accepted is in no answer,
// and is stored when the replicas are back. And another node may lead by now.

// recentContact is less than the 4 s that replicas wait before they elect another leader.
const recentContact = 3 * time.Second

// checkQuorum fails unless info comes from a leader that has just heard from a majority.
func checkQuorum(info *jetstream.StreamInfo) error {
	if info.Config.Replicas <= 1 || info.Cluster == nil {
		return nil
	}
	if info.Cluster.Leader == "" { // Any replica answers then.
		return errors.New("it has no leader")
	}
	inContact := 0
	for _, replica := range info.Cluster.Replicas {
		everSeen := replica.Active > 0 || replica.Current
		if everSeen && replica.Active < recentContact {
			inContact++
		}
	}
	if inContact < info.Config.Replicas/2 {
		return fmt.Errorf("its leader has heard from only %d of %d other replicas in %s", inContact, info.Config.Replicas-1, recentContact)
	}
	return nil
}

// awaitAccepted waits until a replicated stream has stored all that its leader has accepted.
// Messages on whose subject that cannot be asked are given up, though they may yet be found.
func (r *Relay) awaitAccepted(ctx context.Context, js jetstream.JetStream, stream jetstream.Stream, messages []*outgoing) error {
	info := stream.CachedInfo()
	if info.Config.Replicas <= 1 {
		return nil
	}
	accepted := r.lastAccepted(ctx, js, info.Config.Name, messages)
	pause := pace.NewBackoff(5*time.Millisecond, 100*time.Millisecond)
	for began := time.Now(); info.State.LastSeq < accepted; {
		var err error
		if info, err = stream.Info(ctx); err != nil {
			return err
		}
		if lacking := info.State.LastSeq < accepted; lacking && (time.Since(began) > r.conn.ackWait || !pause.Wait(ctx)) {
			return fmt.Errorf("%d messages that its leader has accepted wait for a quorum", accepted-info.State.LastSeq)
		}
	}
	return nil
}

// lastAccepted asks on each subject, so that one which may not be used holds up no other.
func (r *Relay) lastAccepted(ctx context.Context, js jetstream.JetStream, stream string, messages []*outgoing) (last uint64) {
	bySubject := map[string][]*outgoing{}
	for _, m := range messages {
		if m.open() && m.to.Stream == stream {
			bySubject[m.subject()] = append(bySubject[m.subject()], m)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, r.conn.ackWait)
	defer cancel()
	var mu sync.Mutex
	var probes sync.WaitGroup
	for subject, messages := range bySubject {
		probes.Go(func() {
			taker, accepted, err := broker.Accepted(ctx, js.Conn(), subject)
			if nobodyListened(err) {
				r.streams.forgetRoute(subject)
			}
			if err != nil {
				p, _ := judge(js, fmt.Errorf("publish a probe to %s, to learn what its stream has accepted: %w", subject, err))
				giveUp(messages, p)
			} else if taker == stream { // confirmRoutes sees to the others.
				mu.Lock()
				defer mu.Unlock()
				last = max(last, accepted)
			}
		})
	}
	probes.Wait()
	return last
}
