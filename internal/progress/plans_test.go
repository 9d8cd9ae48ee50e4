package progress

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/telemetry"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestNoStatementReadsTheRowsOfOtherKeys(t *testing.T) {
	const fill = testenv.Backlog + `;
		INSERT INTO semel.progress_logs (id, scope, key, tasks, first_seq, last_seq, woke_at) SELECT id, '', key, ARRAY[id], 1, 1, now() - interval '1 hour' FROM backlog;
		INSERT INTO semel.progress_events (log, seq, task, index, stream, value) SELECT id, 1, id, 0, 'text', '1' FROM backlog;
		INSERT INTO semel.progress_steps (log, task, step, events) SELECT id, id, id, '' FROM backlog`
	testenv.WantBoundedReads(t, fill, 200, func(t *testing.T, db *pg.DB, step testenv.Step) {
		ctx := t.Context()
		var flushes []*flush
		var pages []*page
		var watches []*watch
		for range 2 {
			task := &Task{Identity: semel.Identity{Key: pg.NewToken().String()}, Lease: schema.Lease{ID: pg.NewToken(), Token: pg.NewToken()}}
			step("lease", db.Do(ctx, func(b *pg.Batch) {
				b.Queue(`INSERT INTO {schema}.task_pending (id, token, key, aside, consumer, scope, hop, state, reason, error, attempts, stalls, crashes, abandoning, due_at, subject, envelope, stream, stream_seq)
					VALUES ($1, $2, $3, false, 'shop', '', '', 'running', '', '', 0, 0, 0, false, now(), '', '', '', 0)`, task.Lease.ID.Arg(), task.Lease.Token.Arg(), task.Identity.Key)
			}))
			low, high := idRange(task.Identity.Key)
			pages, watches = append(pages, &page{log: task.log()}), append(watches, &watch{key: task.Identity.Key, log: task.log(), low: low, high: high})
			flushes = append(flushes, &flush{task: task, log: task.log(), first: 1, resets: 1, rows: []Row{{Stream: "text"}}, steps: []*keptStep{{id: task.Lease.ID}}})
		}
		for n := range 2 { // One alone has other statements than several.
			for _, f := range flushes[:n+1] {
				f.known, f.last = f.last, f.last+1
				f.rows[0].Seq = f.last
			}
			step("store", storeFlushes(ctx, db, time.Minute, flushes[:n+1]))
			step("read", readPages(ctx, db, pages[:n+1]))
			_, _, err := poll(ctx, db, watches[:n+1], true)
			step("poll", err)
		}
		_, _, err := loadLog(ctx, db, flushes[0].task)
		step("load", err)
		step("purge", db.Do(ctx, func(b *pg.Batch) {
			b.Queue(`WITH purged AS (SELECT $1::uuid AS id, $2::text AS key), `+Purge+` SELECT`, flushes[0].task.Lease.ID.Arg(), flushes[0].task.Identity.Key)
			b.Queue(DropEmptyLogs)
		}))
	})
}

func TestATaskHasOnlySoManyEvents(t *testing.T) {
	meters, err := telemetry.New("shop", nil, nil)
	testenv.Must(t, err)
	w := (&Store{Telemetry: meters}).NewWriter(Task{})
	w.lost = true // So that it stores none.
	written := 0
	for ; err == nil; written++ {
		err = w.Write(context.Background(), "n", []byte("1"))
	}
	if !errors.Is(err, ErrFull) || written != maxEvents+1 {
		t.Errorf("event %d was refused with %v", written, err)
	}
}
