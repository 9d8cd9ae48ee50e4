package main

import (
	"context"
	"errors"
	"time"

	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/testing/wirefault"
)

// loseLeader takes a stream's leader away with lose, until another has been
// elected, and brings it back with the function that lose returns.
func (r *rig) loseLeader(ctx context.Context, f *fault, lose func(*node) (bringBack func() error)) (int, error) {
	r.clusterLock.Lock()
	defer r.clusterLock.Unlock()
	stream := pick(f, tasksStream, briefStream, eventsStream)
	leader, err := r.cluster.leader(ctx, stream)
	if err != nil {
		return 0, err
	}
	if err := r.whenActive(ctx, f, "backend_xid IS NOT NULL"); err != nil {
		return 0, err
	}
	healed := r.noteOutage()
	bringBack := lose(leader)
	_, err = r.cluster.leader(ctx, stream, leader)
	pace.Sleep(ctx, lease/4)
	err = errors.Join(err, bringBack())
	healed()
	r.noteHealing(f, nil)
	if err != nil {
		return 0, err
	}
	return 1, r.cluster.awaitHealth(ctx)
}

func (r *rig) stopLeader(ctx context.Context, f *fault) (int, error) {
	return r.loseLeader(ctx, f, func(leader *node) func() error {
		bounded, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		_, err := leader.process.Stop(bounded)
		return func() error { return errors.Join(err, leader.start()) }
	})
}

func (r *rig) killLeader(ctx context.Context, f *fault) (int, error) {
	return r.loseLeader(ctx, f, func(leader *node) func() error {
		leader.process.Kill()
		return leader.start
	})
}

// partition parts the leader from the other nodes, and not from its clients. It
// goes on taking itself for the leader, and what it has sent arrives late.
func (r *rig) partition(ctx context.Context, f *fault) (int, error) {
	return r.loseLeader(ctx, f, func(leader *node) func() error {
		parted := time.Now() // What a leader accepts without a quorum bears the time at which it did.
		holes := arm(leader.routes, (*wirefault.Proxy).BlackHole)
		r.feed.topUp()
		return func() error {
			r.noteHoldUp(parted)
			holes.stop()
			return nil
		}
	})
}
