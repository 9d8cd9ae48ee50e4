package admin

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// actionErase names an erasure in the audit.
const actionErase = "erase"

// erasureSelection selects some keys of a scope, or all of them if Keys is nil.
type erasureSelection struct {
	// shown is the preview that the erasure may not go beyond, if there is one.
	shown *Erasure
	Scope string
	Keys  []string
}

// add selects more keys, and reports whether any is new.
func (e *erasureSelection) add(keys []string) bool {
	before := len(e.Keys)
	e.Keys = slices.Compact(slices.Sorted(slices.Values(slices.Concat(e.Keys, keys))))
	return len(e.Keys) > before
}

// The conditions below take the scope as $1, and the keys as $2.

func selected(column string) string {
	return `($2::text[] IS NULL OR t.` + column + ` = ANY ($2::text[]))`
}

var (
	ofKey     = `t.scope = $1::text AND ` + selected("key")
	ofKeysLog = `t.log = ANY (ARRAY(SELECT id FROM {schema}.progress_logs t WHERE ` + ofKey + `))`
	// A message belongs to the task that it starts, and to the one that sent it.
	ofKeyOrSender = `t.scope = $1::text AND (` + selected("key") + ` OR ` + selected("parent") + `)`
	// A parent has a copy of its child's result.
	ofKeyOrChild  = `t.scope = $1::text AND (` + selected("key") + ` OR ` + selected("child") + `)`
	awaitsItsTask = `t.kind IN ('signal', 'mailbox') AND NOT EXISTS (SELECT FROM {schema}.task_keys k
		WHERE ` + schema.KeyRange("k.id", "t.key") + ` AND k.key = t.key AND k.scope = t.scope OFFSET 0)`
	// The table task_keys has no index by key, but its ids start with the key's hash.
	ofKeyByID = ofKey + ` AND ($2::text[] IS NULL OR t.id = ANY (ARRAY(SELECT k.id FROM unnest($2::text[]) AS w(key),
		LATERAL (SELECT id FROM {schema}.task_keys WHERE ` + schema.KeyRange("id", "w.key") + ` OFFSET 0) k)))`
)

// erasable is the columns of one table that can hold users' data.
type erasable struct {
	// name is what the report calls the table.
	name, table, where string
	// Values are bytea, and texts are text. With neither, the rows are deleted.
	values, texts []string
}

// erasables is in the order in which a task's transaction locks the tables.
var erasables = []erasable{
	{name: "keys", table: "task_keys", where: ofKeyByID, values: []string{"result"}, texts: []string{"cancelled"}},
	{name: "effects", table: "journal_effects", where: ofKey, values: []string{"input", "output"}, texts: []string{"error"}},
	{name: "callers", table: "gateway_calls", where: `t.effect IN (SELECT id FROM {schema}.journal_effects t WHERE ` + ofKey + `)`},
	{name: "memos", table: "journal_memos", where: ofKey, values: []string{"value"}},
	{name: "failures", table: "journal_failures", where: ofKey},
	{name: "progress", table: "progress_events", where: ofKeysLog},
	{name: "progress", table: "progress_steps", where: ofKeysLog},
	{name: "progress", table: "progress_logs", where: ofKey},
	{name: "attempts", table: "task_attempts", where: ofKey, texts: []string{"error"}},
	// A signal whose task has yet to come goes whole, so that no wait is given the marker.
	{name: "answers", table: "journal_answers", where: ofKey + ` AND ` + awaitsItsTask},
	{name: "answers", table: "journal_answers", where: ofKeyOrChild + ` AND NOT (` + awaitsItsTask + `)`, values: []string{"value"}, texts: []string{"error"}},
	{name: "receipts", table: "task_receipts", where: ofKey, texts: []string{"detail"}},
	{name: "outbox_sent", table: "relay_outbox_sent", where: ofKeyOrSender},
	{name: "outbox_sent", table: "relay_log", where: ofKeyOrSender + ` AND t.n <= ` + message.LogMark("t.log")},
	{name: "audit", table: "admin_audit", where: ofKey + ` AND t.action <> '` + actionErase + `'`, texts: []string{"detail"}},
}

// statements returns the one that counts the rows with data, and the one that erases it.
func (e erasable) statements() (count, erase string) {
	table := `{schema}.` + e.table + ` t`
	var holds, assignments []string
	add := func(columns []string, sqlType string) {
		for _, column := range columns {
			marker := `'` + schema.Erased + `'::` + sqlType
			hasData := `t.` + column + ` NOT IN ('', ` + marker + `)`
			holds = append(holds, hasData)
			assignments = append(assignments, column+` = CASE WHEN `+hasData+` THEN `+marker+` ELSE t.`+column+` END`)
		}
	}
	add(e.values, "bytea")
	add(e.texts, "text")
	if len(holds) == 0 {
		return `SELECT count(*) FROM ` + table + ` WHERE ` + e.where, `DELETE FROM ` + table + ` WHERE ` + e.where
	}
	where := ` WHERE ` + e.where + ` AND (` + strings.Join(holds, ` OR `) + `)`
	return `SELECT count(*) FROM ` + table + where, `UPDATE ` + table + ` SET ` + strings.Join(assignments, ", ") + where
}

const unfinishedTask = `SELECT t.id, t.consumer, t.key, coalesce(nullif(t.subject, ''), 'a request'), t.state FROM {schema}.task_pending t WHERE `

// unfinishedWork lists all that keeps a selection from being erased.
var unfinishedWork = []string{
	unfinishedTask + ofKey,
	// A task under another key would replay the effect or the memo.
	unfinishedTask + `t.id IN (SELECT c.task FROM {schema}.journal_memos t JOIN {schema}.journal_memo_callers c ON c.memo = t.id WHERE ` + ofKey + `)`,
	unfinishedTask + `t.id IN (SELECT c.task FROM {schema}.journal_effects t JOIN {schema}.journal_effect_callers c ON c.effect = t.id WHERE ` + ofKey + `)`,
	unfinishedTask + `t.scope = $1::text AND t.key IN (SELECT key FROM {schema}.journal_answers t WHERE ` + ofKeyOrChild + `)`,
	`SELECT task, consumer, key, subject, 'queued' FROM {schema}.queued_intake t WHERE NOT parked AND ` + ofKey,
	`SELECT id, consumer, key, name || ' ' || label, state FROM {schema}.journal_effects t WHERE ` + ofKey + ` AND state IN ('calling', 'unknown', 'held', 'undoing')`,
	`SELECT id, consumer, key, subject, 'unsent' FROM {schema}.relay_unsent t WHERE ` + ofKeyOrSender,
	// It would send its payload again.
	`SELECT md5(name)::uuid, '', name, 'a schedule', 'set until "semel schedule delete"' FROM {schema}.schedules WHERE scope = $1::text AND $2::text[] IS NULL`,
}

// maxUnfinished is the most unfinished records that an erasure names.
const maxUnfinished = 100

// sentCopy is where a stream stored a message.
type sentCopy struct {
	StreamMessage
	ID, Scope, Key string
	// ArrivedAt lists the consumers of this schema that have the task which the message starts.
	ArrivedAt []string
}

// erasureReport is what a selection holds, or held.
type erasureReport struct {
	Erasure
	// known is false if no inbox has any of the keys.
	known bool
	sent  []sentCopy
	// callsElsewhere has the keys outside the selection under which its tasks made calls.
	callsElsewhere []otherKey
}

func newErasureReport() *erasureReport {
	return &erasureReport{Erasure: Erasure{Rows: map[string]int64{}, Messages: []StreamMessage{}}}
}

// otherKey is a key that an erasure leaves alone.
type otherKey struct{ Scope, Key string }

// erasureBatch lets the planner see the selection. It may choose to read a whole table
// only for a whole scope: it takes the ids of one key for a ninth of all keys.
func erasureBatch(db *pg.DB, wholeScope bool) *pg.Batch {
	b := db.OwnBatch(time.Minute)
	b.Queue(`SELECT set_config('enable_seqscan', $1::boolean::text, true), set_config('enable_bitmapscan', 'on', true),
		set_config('plan_cache_mode', 'force_custom_plan', true), set_config('lock_timeout', '10s', true)`, wholeScope)
	return b
}

// keysUnder lists a root, the keys that descend from it, and those of the
// messages that they have sent, which may not have arrived yet. The column root
// bridges a generation that was purged, and parent serves a key that is no entry point.
// A message that is queued or set aside has no row in task_keys, and can outlast the outbox's copy.
func keysUnder(ctx context.Context, db *pg.DB, scope, root string) (keys []string, err error) {
	b := erasureBatch(db, true)
	b.Queue(`WITH RECURSIVE family AS (
			(SELECT $2::text AS key UNION SELECT key FROM {schema}.task_keys WHERE scope = $1::text AND root = $2::text)
			UNION SELECT k.key FROM family f,
				LATERAL (SELECT key FROM {schema}.task_keys WHERE parent = f.key AND parent <> '' AND scope = $1::text
					UNION ALL SELECT key FROM {schema}.admin_erased_messages WHERE parent = f.key AND scope = $1::text OFFSET 0) k)
		SELECT ARRAY(SELECT key FROM family
			UNION SELECT child FROM {schema}.journal_answers WHERE scope = $1::text AND kind = 'child' AND key IN (SELECT key FROM family)
			UNION SELECT key FROM {schema}.relay_unsent o WHERE scope = $1::text AND parent IN (SELECT key FROM family)
			UNION SELECT key FROM {schema}.relay_sent WHERE scope = $1::text AND parent IN (SELECT key FROM family)
			UNION SELECT key FROM (SELECT scope, key, envelope FROM {schema}.task_pending WHERE aside
				UNION ALL SELECT scope, key, envelope FROM {schema}.queued_intake) unclaimed
				WHERE scope = $1::text AND position($3::bytea IN envelope) > 0)`, scope, root, rootInEnvelope(root)).
		QueryRow(func(row pgx.Row) error { return row.Scan(&keys) })
	err = db.ReadOnce(ctx, b)
	return keys, err
}

// previewErasure reports what eraseData would do, and changes nothing.
func previewErasure(ctx context.Context, db *pg.DB, e erasureSelection) (*erasureReport, error) {
	b, report := erasureBatch(db, e.Keys == nil), newErasureReport()
	findUnfinished(b, e, report) // First, so that a message which is sent meanwhile is in one list at least.
	findCopies(b, e, report)
	for _, table := range erasables {
		count, _ := table.statements()
		b.Queue(count, e.Scope, e.Keys).QueryRow(func(row pgx.Row) error {
			var n int64
			err := row.Scan(&n)
			report.count(table.name, n)
			return err
		})
	}
	return report, db.ReadOnce(ctx, b)
}

// eraseData removes a selection's data in one transaction, together with its entry in
// the audit. If the report names unfinished work, nothing was changed.
func eraseData(ctx context.Context, db *pg.DB, e erasureSelection, gone []string, entry schema.AuditRecord) (*erasureReport, error) {
	b, report := erasureBatch(db, e.Keys == nil), newErasureReport()
	// In the order of every claim, so that it cannot deadlock with a group of duplicates.
	b.Queue(`SELECT count(*) FROM (SELECT FROM {schema}.task_keys t WHERE `+ofKeyByID+` ORDER BY id FOR UPDATE) locked`, e.Scope, e.Keys)
	findCopies(b, e, report)
	keepPlaces(b, e, gone)
	for _, table := range erasables {
		_, erase := table.statements()
		b.Queue(erase, e.Scope, e.Keys).Exec(func(tag pgconn.CommandTag) error {
			report.count(table.name, tag.RowsAffected())
			return nil
		})
	}
	// Last, so that it sees every task that has written what was just erased.
	findUnfinished(b, e, report)
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return nil, err
	}
	defer tx.End(ctx)
	if len(report.Unfinished) > 0 {
		return report, nil
	}
	if err := e.shown.covers(report); err != nil {
		return nil, err
	}
	b = db.NewBatch()
	schema.Audit(b, entry.Actor, actionErase, []schema.AuditRecord{entry})
	return report, tx.Commit(ctx, b)
}

func (r *erasureReport) found() bool { return r.known || len(r.Rows)+len(r.Unfinished)+len(r.sent) > 0 }

func (r *erasureReport) count(table string, rows int64) {
	if rows > 0 {
		r.Rows[table] += rows
	}
}

func findCopies(b *pg.Batch, e erasureSelection, report *erasureReport) {
	b.Queue(`SELECT EXISTS (SELECT FROM {schema}.task_keys t WHERE `+ofKeyByID+`)`, e.Scope, e.Keys).
		QueryRow(func(row pgx.Row) error { return row.Scan(&report.known) })
	b.Queue(`SELECT stream, stream_seq, subject, false, id::text, scope, key, ARRAY(SELECT consumer FROM {schema}.task_keys k
			WHERE `+schema.KeyRange("k.id", "t.key")+` AND k.key = t.key AND k.scope = t.scope AND k.hop = t.hop AND `+schema.HasArrived+`)
		FROM `+sentPlaces+` t WHERE `+ofKeyOrSender+` ORDER BY stream, stream_seq`, e.Scope, e.Keys).
		Query(func(rows pgx.Rows) (err error) {
			report.sent, err = pgx.CollectRows(rows, pgx.RowToStructByPos[sentCopy])
			return err
		})
	b.Queue(`SELECT DISTINCT t.scope, t.key FROM {schema}.journal_effects t JOIN {schema}.journal_effect_callers c ON c.effect = t.id
		WHERE c.task IN (SELECT id FROM {schema}.task_keys t WHERE `+ofKeyByID+`) AND NOT (`+ofKey+`)
			AND t.input <> '`+schema.Erased+`'::bytea ORDER BY 1, 2 LIMIT $3::int`, e.Scope, e.Keys, maxUnfinished).
		Query(func(rows pgx.Rows) (err error) {
			report.callsElsewhere, err = pgx.CollectRows(rows, pgx.RowToStructByPos[otherKey])
			return err
		})
}

func findUnfinished(b *pg.Batch, e erasureSelection, report *erasureReport) {
	b.Queue(`SELECT id::text, consumer, $1::text, key, what, state, '', '' FROM (`+strings.Join(unfinishedWork, ` UNION `)+`)
		AS work(id, consumer, key, what, state) ORDER BY key, consumer, what LIMIT $3::int`, e.Scope, e.Keys, maxUnfinished).
		Query(func(rows pgx.Rows) (err error) {
			report.Unfinished, err = pgx.CollectRows(rows, pgx.RowToStructByPos[Target])
			return err
		})
}
