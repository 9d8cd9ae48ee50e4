package consumer_test

import (
	"context"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/queue"
	"github.com/semel/semel/internal/schema"
)

// These tests act as a copy that has frozen between two of its steps.

func (r *rig) queue() *queue.Queue {
	tables, err := pg.New(r.Pool, "")
	must(r.t, err)
	q := queue.New(tables, "orders")
	q.Lease = time.Hour
	return q
}

func TestTrackThatACrashHasUndoneIsNotReadFromTheMiddle(t *testing.T) {
	r := newRig(t)
	q, ctx := r.queue(), t.Context()
	_, err := q.Open(ctx)
	must(t, err)
	stored := time.Now()
	place := func(keys ...string) {
		for _, key := range keys {
			sequence := map[string]uint64{"x-0": 1, "a-0": 2, "a-1": 3}[key]
			message := &schema.Message{Subject: placeOrder, Stream: "TASKS", Sequence: sequence, StoredAt: stored}
			must(t, q.Copy(ctx, []*queue.Incoming{{Identity: semel.Identity{Key: key}, OrderingKey: key[:1], Message: message}}))
		}
		_, err := q.Place(ctx, queue.Horizon{Sequence: 3})
		must(t, err)
	}
	place("x-0", "a-0", "a-1")
	tracks, err := q.Exchange(ctx, nil, queue.Want{Tracks: 2})
	must(t, err)
	wantEqual(t, "tracks taken", len(tracks), 2)

	r.Exec(`DELETE FROM semel.queued_entries; DELETE FROM semel.queued_tracks; UPDATE semel.queued_consumers SET placed = 0`)
	place("a-0", "a-1")
	must(t, q.Read(ctx, tracks))
	wantEqual(t, "entries read", len(tracks[0].Entries)+len(tracks[1].Entries), 0)
}

func TestAskingWithALeaseThatIsGoneCutsNoSnoozeShort(t *testing.T) {
	r := newOrderedRig(t)
	stop := r.run(long.placing(r.worker(byAccount), func(context.Context, *orderTask) error { return semel.Snooze(time.Hour) }))
	r.order("a-0")
	r.waitCount(1, `SELECT count(*) FROM semel.queued_tracks WHERE state = 'blocked'`)
	stop()

	rows, err := r.queue().Parked(t.Context(), pg.ID{})
	must(t, err)
	row := rows[0]
	row.Token = pg.NewToken()
	task := &queue.Incoming{Identity: semel.Identity{Key: row.Key}, OrderingKey: "a", Route: placeOrder, Message: &row.Message, Parked: row.ID}
	_, err = r.queue().Ask(t.Context(), []*queue.Incoming{task}, rows)
	must(t, err)
	r.wantCount(0, `SELECT count(*) FROM semel.queued_entries WHERE due`)
}
