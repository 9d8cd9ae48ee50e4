package relay

import (
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
)

// OpenLog gives a worker a log, under a lease.
func OpenLog(ctx context.Context, db *pg.DB, id int64, lease time.Duration) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.relay_logs (id, due_at) VALUES ($1::bigint, clock_timestamp() + $2::interval)`, id, lease)
	})
}

// aboveMark is the unsent rows of the log $1.
var aboveMark = `FROM {schema}.relay_log WHERE log = $1::bigint AND n > ` + message.LogMark("$1::bigint")

// dropLog is for a log in which every number that was given out is below the mark, unless a failover has undone that.
func dropLog(ctx context.Context, db *pg.DB, id int64) error {
	return db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`DELETE FROM {schema}.relay_logs WHERE id = $1::bigint AND NOT EXISTS (SELECT `+aboveMark+`)`, id)
	})
}

// MarkMove is what a worker has to record of its log.
type MarkMove struct {
	Log    int64
	Sender string
	// Positions is where the stream has the messages that follow the number From. One
	// that has been rolled back or moved to the outbox has 0.
	From      int64
	Positions []int64
	// Lease is 0 unless it is to be renewed.
	Lease time.Duration
}

// marksPerRow keeps a row's positions small enough to be read in place.
const marksPerRow = 200

// A failover can lose an earlier move of the mark, or a row's move to the outbox. Then the
// log has a row that its worker takes for settled, and must be swept.
var moveMark = `WITH held AS (SELECT FROM {schema}.relay_logs WHERE id = $1::bigint AND NOT closed
			AND NOT EXISTS (SELECT ` + aboveMark + ` AND n <= $2::bigint)
			AND NOT EXISTS (SELECT FROM unnest(array_positions($4::bigint[], 0::bigint)) gone, LATERAL (SELECT ` + aboveMark + ` AND n = $2::bigint + gone OFFSET 0) back)
			FOR SHARE),
		moved AS (INSERT INTO {schema}.relay_marks (log, upto, consumer, positions)
			SELECT $1::bigint, $2::bigint + i + cardinality(part), $3::text, part
			FROM held, generate_series(0, cardinality($4::bigint[]) - 1, ` + strconv.Itoa(marksPerRow) + `) i,
				LATERAL (SELECT ($4::bigint[])[i + 1 : i + ` + strconv.Itoa(marksPerRow) + `] AS part) p
			ON CONFLICT DO NOTHING)
	SELECT EXISTS (SELECT FROM held)`

// MoveMark reports whether the log is still its worker's. It may be repeated, with as many positions or more.
func MoveMark(ctx context.Context, db *pg.DB, m MarkMove) (held bool, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		if m.Lease > 0 {
			b.Queue(`UPDATE {schema}.relay_logs SET due_at = clock_timestamp() + $2::interval WHERE id = $1::bigint AND NOT closed`, m.Log, m.Lease)
		}
		b.Queue(moveMark, m.Log, m.From, m.Sender, m.Positions).QueryRow(func(row pgx.Row) error { return row.Scan(&held) })
	})
	return held, err
}

// toOutbox moves the rows above the mark of the log $1 that meet a condition. They are due,
// under the token $2, and keep their floors, so a relay looks for them before it publishes them.
func toOutbox(condition string) string {
	const columns = `id, created_at, floor_created, floor_seq, floor_time, floor_stream, needs_listener, consumer, scope, key, hop, parent, subject, envelope, payload`
	return `WITH moved AS (DELETE ` + aboveMark + ` AND ` + condition + ` RETURNING *)
		INSERT INTO {schema}.relay_outbox (not_before, due_at, token, ` + columns + `) SELECT created_at, now(), $2::uuid, ` + columns + ` FROM moved ORDER BY n`
}

var allToOutbox, someToOutbox = toOutbox("true"), toOutbox("n = ANY ($3::bigint[])")

// leaveLogs gives rows of the outbox to those of a worker's own messages that are still in a log.
func leaveLogs(b *pg.Batch, rows []*message.Outgoing) {
	type claim struct {
		log   int64
		token pg.ID
	}
	numbers := map[claim][]int64{}
	for _, o := range rows {
		if c := (claim{o.Place.Log, o.Token}); o.Logged() {
			numbers[c] = append(numbers[c], o.Place.N)
		}
	}
	for c, ns := range numbers {
		b.Queue(someToOutbox, c.log, c.token.Arg(), ns)
	}
}

// anyLogIsDue is true if a worker's lease has lapsed, or a closed log is to be swept again.
const anyLogIsDue = `EXISTS (SELECT FROM {schema}.relay_logs WHERE id > 0 AND due_at <= now())`

// A commit that saw the log open can land at any time. So a closed log is swept again and
// again, until no transaction is left that is as old as its second sweep. By then the first
// had committed, so a newer one finds the log closed.
const closeLog = `UPDATE {schema}.relay_logs l SET closed = true, due_at = clock_timestamp() + $1::interval,
		horizon = coalesce(l.horizon, CASE WHEN l.closed THEN pg_current_xact_id()::xid END)
	FROM (SELECT id, horizon FROM {schema}.relay_logs WHERE id > 0 AND due_at <= now() ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED) was
	WHERE l.id = was.id
	RETURNING l.id, was.horizon IS NOT NULL AND NOT EXISTS (SELECT FROM pg_catalog.pg_stat_activity
		WHERE datname = current_database() AND pid <> pg_backend_pid() AND greatest(age(backend_xid), age(backend_xmin)) > age(was.horizon))`

// SweepLog closes one log that is due, and moves its unsent messages to the outbox. It reports whether it found one.
func SweepLog(ctx context.Context, db *pg.DB, lease time.Duration) (found bool, err error) {
	var id int64
	var quiet bool
	b := db.OwnBatch(lease)
	pg.Each(b.Queue(closeLog, lease), func(rows pgx.Rows) error { return rows.Scan(&id, &quiet) })
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return false, err
	}
	defer tx.End(ctx)
	if id == 0 {
		return false, nil
	}
	b = db.NewBatch()
	b.Queue(allToOutbox, id, pg.ID{}.Arg())
	if quiet {
		b.Queue(`DELETE FROM {schema}.relay_logs WHERE id = $1::bigint`, id)
	}
	return true, tx.Commit(ctx, b)
}
