package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/internal/kit/pace"
)

// restoreStore backs up all three nodes, lets work go on, and then puts them back
// to the backup. They lose tasks, events and acks that they had confirmed.
//
// Then it follows "After the broker lost data" in docs/operations.md: the
// producer sends its tasks again, and an operator republishes.
func (r *rig) restoreStore(ctx context.Context, f *fault) (int, error) {
	r.clusterLock.Lock()
	defer r.clusterLock.Unlock()
	if err := r.whenActive(ctx, f, "backend_xid IS NOT NULL"); err != nil {
		return 0, err
	}
	r.journal.record()
	began := time.Now()
	if err := r.cluster.backUp(); err != nil {
		return 0, err
	}
	if err := r.awaitEvents(ctx, f); err != nil {
		return 0, err
	}
	pace.Sleep(ctx, pick(f, 0, lease/4, lease/2))

	healed := r.noteOutage()
	if err := r.journal.resendAfter(ctx, func() error { return r.cluster.restore(ctx) }); err != nil {
		return 0, err
	}
	healed()
	r.noteHealing(f, nil)
	lost, err := r.republish(ctx, began)
	r.losses = append(r.losses, span{began, time.Now()})
	if err == nil && lost == 0 {
		err = errors.New("the operator found no message missing, though some were stored after the backup")
	}
	return lost, err
}

// awaitEvents returns when a relay has been told that a new event is stored.
func (r *rig) awaitEvents(ctx context.Context, f *fault) error {
	backedUp := time.Now()
	r.feed.topUp()
	return r.underLoad(ctx, f, "an event after the backup", func(ctx context.Context) (bool, error) {
		lately := admin.Filter{State: "sent", Stream: eventsStream, Since: time.Now().Add(-lease / 2)}
		sent, err := r.operator.Messages(ctx, lately, admin.Page{Limit: 1000})
		return slices.ContainsFunc(sent.Items, func(m admin.Message) bool { return m.CreatedAt.After(backedUp) }), err
	})
}

// republish returns how many messages were missing.
func (r *rig) republish(ctx context.Context, since time.Time) (missing int, err error) {
	// A relay may have been told that a message is stored, and not yet have noted it.
	restored := time.Now()
	err = await(ctx, "the outbox to send what it had at the restore", func(ctx context.Context) (bool, error) {
		pace.Sleep(ctx, lease/4) // The question reads the whole outbox.
		unsent, err := r.operator.Messages(ctx, admin.Filter{Before: restored}, admin.Page{Limit: 1000})
		anyDue := slices.ContainsFunc(unsent.Items, func(m admin.Message) bool { return m.State != "delayed" })
		return err == nil && !anyDue && unsent.Next == "", err
	})
	if err != nil {
		return 0, err
	}
	request := admin.Request{Action: admin.Republish, Filter: admin.Filter{Since: since, Before: time.Now()}, Actor: "torture"}
	err = await(ctx, "republishing", func(ctx context.Context) (bool, error) {
		result, err := r.operator.Do(ctx, request)
		if result != nil {
			missing += result.Applied
		}
		if err != nil {
			return false, err
		}
		for _, t := range result.Targets {
			if t.Skipped != "" && t.Skipped != admin.SkippedInStream {
				return false, fmt.Errorf("message %s of key %s was skipped: %s", t.What, t.Key, t.Skipped)
			}
		}
		return true, nil
	})
	return missing, err
}
