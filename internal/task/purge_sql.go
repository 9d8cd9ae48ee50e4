package task

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/progress"
	"github.com/semel/semel/internal/schema"
)

// A feature joins purging by adding a line to one of the three lists below. Each
// condition is about a row t that has a scope and a key, and must be answered by
// an index. OFFSET 0 keeps the planner from turning it into a join.

// keepsKey lists what makes a task unresolved, in any consumer. While one of them
// holds, the key stays, and so does all that hangs on it.
var keepsKey = []string{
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
	{table: "journal_effects", age: "created_at", byKey: true, where: ownRecord + ` AND updated_at < now() - $2::interval
		AND state IN ('done', 'failed', 'rejected', 'undone') AND coalesce(guard_until < now(), true) AND NOT ` + leadsToAnother + `
		AND NOT EXISTS (SELECT FROM {schema}.journal_effect_callers c WHERE c.effect = t.id
			AND EXISTS (SELECT FROM {schema}.task_keys WHERE id = c.task OFFSET 0) OFFSET 0)`},
	// These three have no index by age, which would cost every call more than it saves here.
	{table: "journal_limits", age: "used_at", where: `coalesce(greatest(next_at, closed_until) < now(), true)`, keep: `interval '24 hours'`},
	{table: "journal_permits", age: "expires_at", where: "true", keep: `interval '0'`},
	{table: "journal_memo_callers", age: "at", where: `NOT EXISTS (SELECT FROM {schema}.task_pending WHERE id = t.task OFFSET 0)`},
	// These two are left over from a Ledger or a failed request, or were shared. A task's own go with its key.
	{table: "journal_memos", age: "created_at", where: ownRecord + ` AND NOT ` + memoIsShared},
	{table: "journal_failures", age: "created_at", where: ownRecord},
	{table: "task_attempts", age: "at", byKey: true, where: ownRecord},
	// A child's answer is what keeps a later task under its parent's key from giving a child the same key.
	{table: "journal_answers", age: "created_at", byKey: true, where: forgotten + ` AND (t.child IS NULL OR NOT EXISTS (SELECT FROM {schema}.task_keys k
		WHERE ` + schema.KeyRange("k.id", "t.child") + ` AND k.key = t.child AND k.scope = t.scope OFFSET 0))`, keep: longestRetention},
	{table: "task_receipts", age: "at", byKey: true, where: forgotten, keep: longestRetention},
	{table: "task_activity", age: "minute", where: ownRow, keep: `interval '192 hours'`},
	{table: "upkeep_failures", age: "last_at", where: "true", keep: `interval '24 hours'`},
	{table: "gateway_requests", age: "at", where: "true", keep: `interval '48 hours'`},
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

// memoIsShared is true of a memo that an unfinished task has used under another key than its own.
const memoIsShared = `EXISTS (SELECT FROM {schema}.journal_memo_callers c WHERE c.memo = t.id
	AND EXISTS (SELECT FROM {schema}.task_pending WHERE id = c.task OFFSET 0) OFFSET 0)`

// longestRetention is for the rows of a key whose consumer is not known.
const longestRetention = `greatest($2::interval, (SELECT max(retention) FROM {schema}.task_consumers WHERE stream <> ''))`

func noneOf(conditions []string) string { return `NOT (` + strings.Join(conditions, ` OR `) + `)` }

// expiry deletes the oldest rows of a table that meet a condition.
type expiry struct {
	table, where string
	// age is a column of time that an index orders.
	age string
	// keep is how long rows stay. The default is the retention.
	keep string
	// byKey is set if the rows are looked at again when their key has been purged.
	byKey bool
}

// cameOfAge is true of the rows that have been kept for long enough by the time until, and had not by the time $4.
func cameOfAge(age, keep, until string) string {
	return age + ` < ` + until + ` - ` + keep + ` AND ` + age + ` >= coalesce($4::timestamptz, '-infinity') - ` + keep
}

func (e expiry) queue(b *pg.Batch, r purgeRound, purgedKeys []string, deleted *int) {
	c, keep := r.consumer, cmp.Or(e.keep, `$2::interval`)
	// Postgres must learn the type of each parameter, also of one that a condition leaves out.
	statement := func(rows string) string {
		return `DELETE FROM {schema}.` + e.table + ` WHERE $1::text IS NOT NULL AND $2::interval IS NOT NULL AND ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.` + e.table + ` t WHERE ` + e.where + ` AND ` + rows + ` FOR UPDATE OF t SKIP LOCKED))`
	}
	b.Queue(statement(cameOfAge(e.age, keep, `now()`)+` ORDER BY `+e.age+` LIMIT $3::int`), c.Name, c.Retention, r.limit, pg.TimeArg(r.since)).Exec(pg.Most(deleted))
	if e.byKey && len(purgedKeys) > 0 {
		b.Queue(statement(`key = ANY ($3::text[]) AND `+e.age+` + `+keep+` < now()`), c.Name, c.Retention, purgedKeys)
	}
}

// purgeRound deletes up to limit keys of a consumer with all that hangs on them, and as many
// other rows from each table. The consumer must be registered.
type purgeRound struct {
	consumer schema.Consumer
	limit    int
	// backlog, if set, is the time since which stored messages may be unread. Any of them could be
	// a duplicate, so a key's retention must have ended by then. That also keeps the watermark behind them.
	backlog time.Time
	// since, if set, leaves out the rows that had come of age by then.
	since time.Time
}

// purged is what a round has done.
type purged struct {
	// most is the largest number of rows that it has deleted from one table.
	most int
	// until is the time by which the rows that it has looked at had come of age.
	until time.Time
}

// PurgeRound runs a round that looks at all old rows, and returns the most that it has deleted from one table.
func PurgeRound(ctx context.Context, db *pg.DB, c schema.Consumer, backlog time.Time, limit int) (deleted int, err error) {
	done, err := purgeRound{consumer: c, limit: limit, backlog: backlog}.run(ctx, db)
	return done.most, err
}

func (r purgeRound) run(ctx context.Context, db *pg.DB) (purged, error) {
	inWorkersPlace := false
	if r.consumer.Stream == "" {
		worker, err := workerNamed(ctx, db, r.consumer.Name)
		if err != nil || worker.recent {
			return purged{}, err
		}
		r.consumer.Retention, inWorkersPlace = max(r.consumer.Retention, worker.retention), worker.retention > 0
	}
	keys, until, err := r.purgeKeys(ctx, db, inWorkersPlace)
	if err != nil {
		return purged{}, err
	}
	done := purged{most: len(keys), until: until}
	err = db.Do(ctx, func(b *pg.Batch) {
		for _, e := range expiries {
			e.queue(b, r, keys, &done.most)
		}
	})
	return done, err
}

// countOverdue counts, up to most, the keys that have stayed past their retention.
func countOverdue(ctx context.Context, db *pg.DB, c schema.Consumer, most int) (n int, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT count(*) FROM (SELECT FROM {schema}.task_keys WHERE consumer = $1::text AND last_seen < now() - $2::interval LIMIT $3::int) k`,
			c.Name, c.Retention, most).QueryRow(func(row pgx.Row) error { return row.Scan(&n) })
	})
	return n, err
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

// ofPurgedTask is true of a step t of a task whose key the statement has purged. IS TRUE
// has Postgres look it up in a hash. A join would be planned for ten keys, and read them all for each row.
const ofPurgedTask = `key = ANY (ARRAY(SELECT key FROM purged)) AND consumer || '' = $1::text AND (scope, key, hop) IN (SELECT scope, key, hop FROM purged) IS TRUE`

// horizon is the time by which a key's retention must have ended.
const horizon = `least(now(), $5::timestamptz)`

// deleteKeys takes each key's steps with it, so that a later task under the key replays none of them.
// Only its calls stay, until no task has the key.
var deleteKeys = `WITH purged AS (DELETE FROM {schema}.task_keys WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.task_keys t
		WHERE consumer = $1::text AND ` + cameOfAge("last_seen", "$2::interval", horizon) + ` AND outcome IS NOT NULL
			AND (` + schema.HasArrived + ` OR last_seen < now() - ` + longestRetention + `) AND ` + noneOf(keepsKey) + `
		ORDER BY last_seen LIMIT $3::int FOR UPDATE OF t SKIP LOCKED)) RETURNING id, scope, key, hop, last_seen),
	waits AS (DELETE FROM {schema}.journal_waits WHERE key = ANY (ARRAY(SELECT key FROM purged)) AND task IN (SELECT id FROM purged) IS TRUE),
	memos AS (DELETE FROM {schema}.journal_memos t WHERE ` + ofPurgedTask + ` AND NOT ` + memoIsShared + `),
	failures AS (DELETE FROM {schema}.journal_failures t WHERE ` + ofPurgedTask + `),
	` + progress.Purge + `,
	newest AS (SELECT max(last_seen) AS at, array_agg(key) AS keys FROM purged),
	advanced AS (UPDATE {schema}.task_consumers
		SET watermark = greatest(watermark, newest.at, CASE WHEN $6::boolean THEN newest.at + $2::interval END)
		FROM newest WHERE name = $1::text AND newest.at IS NOT NULL)
	SELECT keys, ` + horizon + ` FROM newest`

func (r purgeRound) purgeKeys(ctx context.Context, db *pg.DB, inWorkersPlace bool) (keys []string, until time.Time, err error) {
	c, limit := r.consumer, r.limit
	err = db.Do(ctx, func(b *pg.Batch) {
		// A request whose process died, and whose caller never came back.
		b.Queue(`WITH stale AS (DELETE FROM {schema}.task_keys WHERE id = ANY (ARRAY(
				SELECT k.id FROM {schema}.task_pending t JOIN {schema}.task_keys k USING (id)
				WHERE t.consumer = $1::text AND t.due_at < now() - $2::interval AND t.envelope IS NULL
				LIMIT $3::int FOR UPDATE SKIP LOCKED)) RETURNING id)
			DELETE FROM {schema}.task_pending WHERE id = ANY (ARRAY(SELECT id FROM stale))`, c.Name, c.Retention, limit)
		b.Queue(deleteKeys, c.Name, c.Retention, limit, pg.TimeArg(r.since), pg.TimeArg(r.backlog), inWorkersPlace).
			QueryRow(func(row pgx.Row) error { return row.Scan(&keys, &until) })
		b.Queue(progress.DropEmptyLogs)
		if c.Stream != "" {
			b.Queue(purgeStrayPlaceholders, c.Name, c.Retention, limit)
		}
	})
	return keys, until, err
}

// purgeStrayPlaceholders deletes what cancels have left for other consumers whose workers
// have not been seen since. Those may be gone for good, and purge nothing themselves.
var purgeStrayPlaceholders = `WITH purged AS (DELETE FROM {schema}.task_keys WHERE ctid = ANY (ARRAY(
		SELECT stray.ctid FROM {schema}.task_consumers c, LATERAL (SELECT ctid FROM {schema}.task_keys t
			WHERE consumer = c.name AND last_seen > c.seen_at AND last_seen < now() - ` + longestRetention + ` AND NOT ` + schema.HasArrived + ` AND ` + noneOf(keepsKey) + `
			ORDER BY last_seen LIMIT $3::int FOR UPDATE OF t SKIP LOCKED) stray
		WHERE c.stream <> '' AND c.name <> $1::text)) RETURNING consumer, last_seen)
	UPDATE {schema}.task_consumers SET watermark = greatest(watermark, newest.at)
	FROM (SELECT consumer, max(last_seen) AS at FROM purged GROUP BY consumer) newest WHERE name = newest.consumer`
