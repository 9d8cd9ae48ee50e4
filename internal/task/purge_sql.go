package task

import (
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// A feature joins purging by adding a line to one of the three lists below. Each
// condition is about a row t that has a scope and a key, and must be answered by
// an index. OFFSET 0 keeps the planner from turning it into a join.

// keepsKey lists what makes a task unresolved, in any consumer. While one of them
// holds, the key stays, and so does all that hangs on it.
var keepsKey = []string{
	// A queued task may have been cancelled. The first test spares all others the hashing.
	`((SELECT EXISTS (SELECT FROM {schema}.queued_consumers)) AND EXISTS (SELECT FROM {schema}.queued_entries q
		WHERE ` + schema.KeyRange("q.task", "t.key") + ` AND q.key = t.key OFFSET 0))`,
	`EXISTS (SELECT FROM {schema}.task_pending p WHERE p.key = t.key AND p.scope = t.scope OFFSET 0)`,
}

// keepsRecords lists what else keeps the rows that hang on a key.
var keepsRecords = []string{
	`EXISTS (SELECT FROM {schema}.task_keys k WHERE ` + schema.KeyRange("k.id", "t.key") + ` AND k.key = t.key AND k.scope = t.scope OFFSET 0)`,
	// An open effect is all that shows of an unresolved operation in a program with no worker.
	`EXISTS (SELECT FROM {schema}.journal_effects e WHERE e.key = t.key AND e.scope = t.scope
		AND e.state || '' IN ('calling', 'unknown', 'held', 'undoing') OFFSET 0)`,
	message.HasUnsent("parent", "t.scope", "t.key"),
	message.HasUnsent("key", "t.scope", "t.key"),
}

// expiries lists what a consumer's purge deletes after its keys.
var expiries = []expiry{
	{table: "journal_effects", age: "created_at", where: ownRecord + ` AND updated_at < ` + retentionStart + `
		AND state IN ('done', 'failed', 'rejected', 'undone') AND coalesce(guard_until < now(), true) AND NOT ` + leadsToAnother + `
		AND NOT EXISTS (SELECT FROM {schema}.journal_effect_callers c WHERE c.effect = t.id
			AND EXISTS (SELECT FROM {schema}.task_keys WHERE id = c.task OFFSET 0) OFFSET 0)`},
	// These three have no index by age, which would cost every call more than it saves here.
	{table: "journal_limits", age: "used_at", where: `coalesce(greatest(next_at, closed_until) < now(), true)`, before: `now() - interval '24 hours'`},
	{table: "journal_permits", age: "expires_at", where: "true", before: `now()`},
	{table: "journal_memo_callers", age: "at", where: `NOT EXISTS (SELECT FROM {schema}.task_pending WHERE id = t.task OFFSET 0)`},
	{table: "journal_memos", age: "created_at", where: ownRecord + ` AND NOT EXISTS (SELECT FROM {schema}.journal_memo_callers c WHERE c.memo = t.id
		AND EXISTS (SELECT FROM {schema}.task_pending WHERE id = c.task OFFSET 0) OFFSET 0)`},
	{table: "journal_failures", age: "created_at", where: ownRecord},
	{table: "task_attempts", age: "at", where: ownRecord},
	// A child's answer is what keeps a later task under its parent's key from giving a child the same key.
	{table: "journal_answers", age: "created_at", where: forgotten + ` AND (t.child IS NULL OR NOT EXISTS (SELECT FROM {schema}.task_keys k
		WHERE ` + schema.KeyRange("k.id", "t.child") + ` AND k.key = t.child AND k.scope = t.scope OFFSET 0))`, before: longestRetention},
	{table: "task_receipts", age: "at", where: forgotten, before: longestRetention},
	{table: "task_activity", age: "minute", where: ownRow, before: `now() - interval '192 hours'`},
	{table: "upkeep_failures", age: "last_at", where: "true", before: `now() - interval '24 hours'`},
	{table: "gateway_requests", age: "at", where: "true", before: `now() - interval '48 hours'`},
}

// The parts that an expiry is written with.
var (
	// ownRow is true of the rows of the consumer that purges.
	ownRow = `t.consumer = $1::text`
	// forgotten is true of a row whose key nothing needs any more.
	forgotten = noneOf(keepsKey) + ` AND ` + noneOf(keepsRecords)
	ownRecord = ownRow + ` AND ` + forgotten
)

// leadsToAnother is true of an effect through which its label finds a later record.
const leadsToAnother = `(t.error = '` + journal.Superseded + `' AND EXISTS (SELECT FROM {schema}.journal_effects e
	WHERE e.key = t.key AND e.scope = t.scope AND e.label = t.label AND e.created_at > t.created_at OFFSET 0))`

const retentionStart = `now() - $2::interval`

// longestRetention is for the rows of a key whose consumer is not known.
const longestRetention = `now() - greatest($2::interval, (SELECT max(retention) FROM {schema}.task_consumers WHERE stream <> ''))`

func noneOf(conditions []string) string { return `NOT (` + strings.Join(conditions, ` OR `) + `)` }

// expiry deletes the oldest rows of a table that meet a condition.
type expiry struct {
	table, where string
	// age is a column of time that an index orders.
	age string
	// before is the time from which rows stay. The default is the start of the retention.
	before string
}

// ageRange is true of the rows that a round looks at, of those that are older than before.
func ageRange(age, before string, sweep bool) string {
	if sweep {
		return age + ` < ` + before
	}
	return age + ` < ` + before + ` AND ` + age + ` > ` + before + ` - interval '10 minutes'`
}

func (e expiry) statement(sweep bool) string {
	before := e.before
	if before == "" {
		before = retentionStart
	}
	// Postgres must learn the type of each parameter, also of one that a condition leaves out.
	return `DELETE FROM {schema}.` + e.table + ` WHERE $1::text IS NOT NULL AND $2::interval IS NOT NULL AND ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.` + e.table + ` t WHERE ` + ageRange(e.age, before, sweep) + ` AND ` + e.where + `
		ORDER BY ` + e.age + ` LIMIT $3::int FOR UPDATE OF t SKIP LOCKED))`
}

// PurgeRound deletes up to limit rows from each of a consumer's tables, and returns
// the largest number. If backlog is set, messages stored since then may be unread.
// Any of them could be a duplicate, so a key's retention must have ended by then.
// That also keeps the watermark behind them. The consumer must be registered.
func PurgeRound(ctx context.Context, db *pg.DB, c schema.Consumer, backlog time.Time, limit int) (deleted int, err error) {
	return purgeRound(ctx, db, c, backlog, limit, true)
}

// purgeRound looks only at rows that have just come of age, unless it is to sweep.
func purgeRound(ctx context.Context, db *pg.DB, c schema.Consumer, backlog time.Time, limit int, sweep bool) (deleted int, err error) {
	inWorkersPlace := false
	if c.Stream == "" {
		worker, err := workerNamed(ctx, db, c.Name)
		if err != nil || worker.recent {
			return 0, err
		}
		c.Retention, inWorkersPlace = max(c.Retention, worker.retention), worker.retention > 0
	}
	deleted, err = purgeKeys(ctx, db, c, backlog, limit, inWorkersPlace, sweep)
	if err != nil {
		return 0, err
	}
	err = db.Do(ctx, func(b *pg.Batch) {
		for _, e := range expiries {
			b.Queue(e.statement(sweep), c.Name, c.Retention, limit).Exec(pg.Most(&deleted))
		}
	})
	return deleted, err
}

// absentWorker is the worker that shares its name with an inbox, or the zero value.
// Only a worker knows its backlog, so purging is left to it until it has been away
// for a whole retention. A duplicate of a key that is purged then may be in that backlog,
// so the watermark goes to the end of the key's retention.
type absentWorker struct {
	retention time.Duration
	recent    bool
}

func workerNamed(ctx context.Context, db *pg.DB, name string) (worker absentWorker, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT retention, seen_at > now() - retention FROM {schema}.task_consumers WHERE name = $1::text AND stream <> ''`, name),
			func(rows pgx.Rows) error { return rows.Scan(&worker.retention, &worker.recent) })
	})
	return worker, err
}

func purgeKeys(ctx context.Context, db *pg.DB, c schema.Consumer, backlog time.Time, limit int, inWorkersPlace, sweep bool) (deleted int, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		// A request whose process died, and whose caller never came back.
		b.Queue(`WITH stale AS (DELETE FROM {schema}.task_keys WHERE id = ANY (ARRAY(
				SELECT k.id FROM {schema}.task_pending t JOIN {schema}.task_keys k USING (id)
				WHERE t.consumer = $1::text AND t.due_at < now() - $2::interval AND t.envelope IS NULL
				LIMIT $3::int FOR UPDATE SKIP LOCKED)) RETURNING id)
			DELETE FROM {schema}.task_pending WHERE id = ANY (ARRAY(SELECT id FROM stale))`, c.Name, c.Retention, limit)
		b.Queue(`WITH purged AS (DELETE FROM {schema}.task_keys WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.task_keys t
				WHERE consumer = $1::text AND `+ageRange("last_seen", "least(now(), $4::timestamptz) - $2::interval", sweep)+` AND outcome IS NOT NULL
					AND (`+schema.HasArrived+` OR last_seen < `+longestRetention+`) AND `+noneOf(keepsKey)+`
				ORDER BY last_seen LIMIT $3::int FOR UPDATE OF t SKIP LOCKED)) RETURNING id, key, last_seen),
			waits AS (DELETE FROM {schema}.journal_waits WHERE key = ANY (ARRAY(SELECT key FROM purged)) AND task IN (SELECT id FROM purged)),
			newest AS (SELECT max(last_seen) AS at, count(*) AS n FROM purged),
			advanced AS (UPDATE {schema}.task_consumers
				SET watermark = greatest(watermark, newest.at, CASE WHEN $5::boolean THEN newest.at + $2::interval END)
				FROM newest WHERE name = $1::text AND newest.n > 0)
			SELECT n FROM newest`, c.Name, c.Retention, limit, pg.TimeArg(backlog), inWorkersPlace).
			QueryRow(func(row pgx.Row) error { return row.Scan(&deleted) })
		if c.Stream != "" {
			b.Queue(purgeStrayPlaceholders, c.Name, c.Retention, limit)
		}
	})
	return deleted, err
}

// purgeStrayPlaceholders deletes what cancels have left for other consumers whose workers
// have not been seen since. Those may be gone for good, and purge nothing themselves.
var purgeStrayPlaceholders = `WITH purged AS (DELETE FROM {schema}.task_keys WHERE ctid = ANY (ARRAY(
		SELECT stray.ctid FROM {schema}.task_consumers c, LATERAL (SELECT ctid FROM {schema}.task_keys t
			WHERE consumer = c.name AND last_seen > c.seen_at AND last_seen < ` + longestRetention + ` AND NOT ` + schema.HasArrived + ` AND ` + noneOf(keepsKey) + `
			ORDER BY last_seen LIMIT $3::int FOR UPDATE OF t SKIP LOCKED) stray
		WHERE c.stream <> '' AND c.name <> $1::text)) RETURNING consumer, last_seen)
	UPDATE {schema}.task_consumers SET watermark = greatest(watermark, newest.at)
	FROM (SELECT consumer, max(last_seen) AS at FROM purged GROUP BY consumer) newest WHERE name = newest.consumer`
