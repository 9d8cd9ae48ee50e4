package progress

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// codeLogMoved is the SQLSTATE of a flush whose log is not as its writer knew it.
const codeLogMoved = "SM031"

// Look adds to a batch the question whether earlier runs have stored anything. For the many
// tasks that write no progress, that spares a rerun a round trip.
func (w *Writer) Look(b *pg.Batch) {
	if w == nil || w.knowsSteps() {
		return
	}
	b.Queue(`SELECT NOT EXISTS (SELECT FROM {schema}.progress_logs WHERE id = $1::uuid AND $2::uuid = ANY (tasks))`, w.task.log().Arg(), w.task.Lease.ID.Arg()).
		QueryRow(func(row pgx.Row) error {
			var none bool
			err := row.Scan(&none)
			w.mu.Lock()
			defer w.mu.Unlock()
			w.steps.known = w.steps.known || none
			return err
		})
}

// loadLog reads the log's row first. If the log moves on meanwhile, the next flush finds that out.
func loadLog(ctx context.Context, db *pg.DB, t *Task) (storedLog, map[pg.ID][]byte, error) {
	log, kept := storedLog{own: Streams{}, others: map[string]bool{}}, map[pg.ID][]byte{}
	id, task := t.log().Arg(), t.Lease.ID.Arg()
	err := db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT coalesce(max(first_seq), 0), coalesce(max(last_seq), 0),
				greatest(max(last_seq) + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint)
			FROM {schema}.progress_logs WHERE id = $1::uuid`, id).
			QueryRow(func(row pgx.Row) error { return row.Scan(&log.first, &log.last, &log.next) })
		pg.Each(b.Queue(`SELECT stream, index, value FROM {schema}.progress_events WHERE log = $1::uuid AND task = $2::uuid ORDER BY seq`, id, task),
			func(rows pgx.Rows) error {
				var row Row
				err := rows.Scan(&row.Stream, &row.Index, &row.Value)
				log.own.Apply(row)
				return err
			})
		pg.Each(b.Queue(`SELECT DISTINCT stream FROM {schema}.progress_events WHERE log = $1::uuid AND task <> $2::uuid
			AND (SELECT tasks <> ARRAY[$2::uuid] FROM {schema}.progress_logs WHERE id = $1::uuid)`, id, task),
			func(rows pgx.Rows) error {
				var name string
				err := rows.Scan(&name)
				log.others[name] = true
				return err
			})
		pg.Each(b.Queue(`SELECT step, events FROM {schema}.progress_steps WHERE log = $1::uuid AND task = $2::uuid`, id, task),
			func(rows pgx.Rows) error {
				var step pg.ID
				var events []byte
				err := rows.Scan(&step, &events)
				kept[step] = events
				return err
			})
	})
	return log, kept, err
}

// holdLeases keeps the tasks from being taken over until the flush has committed. A renewal
// passes over a row that is locked, so it also renews the leases that are due for that.
const holdLeases = `WITH changed AS (SELECT id, due_at FROM {schema}.task_pending WHERE ` + schema.Leased + ` ORDER BY id FOR NO KEY UPDATE),
	renewed AS (UPDATE {schema}.task_pending SET due_at = clock_timestamp() + $3::interval
		WHERE id = ANY (ARRAY(SELECT id FROM changed WHERE due_at < clock_timestamp() + $3::interval * 0.7))) ` + schema.RequireLeased

var moveLogs = pg.NewBulk(`WITH f AS (SELECT * FROM {rows}),
	begun AS (INSERT INTO {schema}.progress_logs (id, scope, key, tasks, first_seq, last_seq)
		SELECT id, scope, key, ARRAY[task], first_seq, last_seq FROM f WHERE known = 0 ORDER BY id ON CONFLICT DO NOTHING RETURNING id),
	moved AS (UPDATE {schema}.progress_logs l SET first_seq = f.first_seq, last_seq = f.last_seq, written_at = now(),
			tasks = CASE WHEN f.task = ANY (l.tasks) THEN l.tasks ELSE l.tasks || f.task END,
			earlier = CASE WHEN l.first_seq = f.first_seq THEN l.earlier ELSE l.earlier || int8range(l.first_seq, l.last_seq, '[]') END,
			woke_at = CASE WHEN l.written_at < now() - $1::interval THEN now() ELSE l.woke_at END
		FROM f WHERE l.id = ANY (ARRAY(SELECT id FROM f)) AND l.id = f.id AND l.last_seq = f.known RETURNING l.id)
	SELECT CASE WHEN (SELECT count(*) FROM begun) + (SELECT count(*) FROM moved) = (SELECT count(*) FROM f) THEN true
		ELSE {schema}.fail('`+codeLogMoved+`') END`,
	pg.UUID("id", func(f *flush) pg.ID { return f.log }),
	pg.Text("scope", func(f *flush) string { return f.task.Identity.Scope }),
	pg.Text("key", func(f *flush) string { return f.task.Identity.Key }),
	pg.UUID("task", func(f *flush) pg.ID { return f.task.Lease.ID }),
	pg.Bigint("known", func(f *flush) int64 { return f.known }),
	pg.Bigint("first_seq", func(f *flush) int64 { return f.first }),
	pg.Bigint("last_seq", func(f *flush) int64 { return f.last }))

// part is a row or a step of a flush.
type part[T any] struct {
	of   *flush
	item T
}

var insertRows = pg.NewBulk(`INSERT INTO {schema}.progress_events (log, task, seq, index, stream, value) SELECT * FROM {rows}`,
	pg.UUID("log", func(p part[*Row]) pg.ID { return p.of.log }),
	pg.UUID("task", func(p part[*Row]) pg.ID { return p.of.task.Lease.ID }),
	pg.Bigint("seq", func(p part[*Row]) int64 { return p.item.Seq }),
	pg.Int("index", func(p part[*Row]) int { return p.item.Index }),
	pg.Text("stream", func(p part[*Row]) string { return p.item.Stream }),
	pg.Bytes("value", func(p part[*Row]) []byte { return p.item.Value }))

var putSteps = pg.NewBulk(`INSERT INTO {schema}.progress_steps (log, task, step, events) SELECT * FROM {rows}
	ON CONFLICT (log, task, step) DO UPDATE SET events = excluded.events`,
	pg.UUID("log", func(p part[*keptStep]) pg.ID { return p.of.log }),
	pg.UUID("task", func(p part[*keptStep]) pg.ID { return p.of.task.Lease.ID }),
	pg.UUID("step", func(p part[*keptStep]) pg.ID { return p.item.id }),
	pg.Bytes("events", func(p part[*keptStep]) []byte { return pg.NotNull(p.item.events) }))

// storeFlushes commits the flushes of distinct keys, or none of them.
func storeFlushes(ctx context.Context, db *pg.DB, leaseLength time.Duration, all []*flush) error {
	return db.DoShared(ctx, len(all), func(b *pg.Batch) {
		ids, tokens := schema.LeaseArgs(pg.ColumnOf(all, func(f *flush) schema.Lease { return f.task.Lease }))
		b.Queue(holdLeases, ids, tokens, leaseLength)
		moveLogs.Queue(b, all, silence)
		var rows []part[*Row]
		var steps []part[*keptStep]
		for _, f := range all {
			if resets := f.rows[:f.resets]; len(resets) > 0 {
				b.Queue(`DELETE FROM {schema}.progress_events WHERE log = $1::uuid AND index >= ($3::int[])[array_position($2::text[], stream)]`, f.log.Arg(),
					pg.ColumnOf(resets, func(r Row) string { return r.Stream }), pg.ColumnOf(resets, func(r Row) int { return r.Index }))
			}
			for i := range f.rows {
				rows = append(rows, part[*Row]{f, &f.rows[i]})
			}
			for _, step := range f.steps {
				steps = append(steps, part[*keptStep]{f, step})
			}
		}
		if len(rows) > 0 {
			insertRows.Queue(b, rows)
		}
		if len(steps) > 0 {
			putSteps.Queue(b, steps)
		}
	})
}

// Purge is WITH queries that delete the progress of the tasks in another, named purged,
// with their ids and keys. Follow its statement with DropEmptyLogs.
const Purge = `progress_logs AS (UPDATE {schema}.progress_logs SET epoch = epoch + 1, tasks = ARRAY(SELECT task FROM unnest(tasks) task WHERE NOT ` + isPurged + `)
		WHERE key = ANY (ARRAY(SELECT key FROM purged)) AND EXISTS (SELECT FROM unnest(tasks) task WHERE ` + isPurged + `) RETURNING id),
	progress_events AS (DELETE FROM {schema}.progress_events WHERE ` + ofPurgedTask + `),
	progress_steps AS (DELETE FROM {schema}.progress_steps WHERE ` + ofPurgedTask + `)`

const ofPurgedTask = `log = ANY (ARRAY(SELECT id FROM progress_logs)) AND ` + isPurged

// isPurged is looked up in a hash. Without IS TRUE it would be a join, which may read all the purged tasks for each row.
const isPurged = `(task IN (SELECT id FROM purged) IS TRUE)`

// DropEmptyLogs deletes the logs whose last task has been purged.
const DropEmptyLogs = `DELETE FROM {schema}.progress_logs WHERE tasks = '{}'`
