package main

import (
	"context"
	"time"

	"github.com/semel/semel/internal/kit/pace"
)

// keepPace tells the feed when the workers have room for more tasks.
func (r *rig) keepPace(ctx context.Context) {
	for pace.Sleep(ctx, 200*time.Millisecond) {
		r.feed.hasRoom.Store(r.caughtUp(ctx))
	}
}

// caughtUp reports whether few tasks are ready to run: about the agents of one share. With more, an agent
// would queue for long at each of its reruns. It only sets the pace, so it may look at Semel's own tables.
func (r *rig) caughtUp(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, electionWait)
	defer cancel()
	room, ready := max(r.feed.work.share/3, minShare), 0
	err := r.control.QueryRow(ctx, `SELECT (SELECT count(*) FROM semel.task_pending WHERE state IN ('queued', 'running') OR due_at < now())
		+ (SELECT count(*) / 4 FROM semel.relay_unsent)`).Scan(&ready)
	ready += r.feed.unsent()
	for _, c := range r.consumers() {
		if err != nil || ready > room {
			break
		}
		var waiting int
		waiting, _, err = r.backlog(ctx, c.reads(), c.name)
		ready += waiting
	}
	return err == nil && ready <= room
}

// underLoad sends the fault's tasks, and a few more now and then, until fired.
func (r *rig) underLoad(ctx context.Context, f *fault, what string, fired func(context.Context) (bool, error)) error {
	r.feed.released.Add(int64(f.tasks))
	f.tasks = 0
	began := time.Now()
	return await(ctx, what, func(ctx context.Context) (bool, error) {
		// Ever more rarely, and least often while the workers are behind, or a slow machine would be buried.
		every := 2 * lease
		if r.feed.hasRoom.Load() {
			every = min(lease/8+time.Since(began)/3, every)
		}
		if time.Since(later(began, time.UnixMilli(r.feed.toppedUp.Load()))) > every && r.feed.unsent() == 0 {
			r.feed.topUp()
		}
		return fired(ctx)
	})
}
