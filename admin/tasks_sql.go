package admin

import (
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// tasksView is the unfinished tasks. One that retries by itself keeps its version while it fails
// at the same place, or no decision about it could ever be in time.
var tasksView = &view[*Task]{
	from: `SELECT *, created_at AS since_at,
			CASE WHEN reason = '' AND shown_state = 'retrying' THEN 'interrupted' ELSE reason END AS shown_reason,
			CASE WHEN state <> shown_state THEN greatest(due_at, updated_at) ELSE updated_at END AS changed_at,
			CASE WHEN ` + schema.NeedsPerson + ` THEN to_hex((extract(epoch FROM updated_at) * 1000000)::bigint)
				WHEN discarding THEN 'discarding' WHEN abandoning THEN 'abandoning'
				ELSE left(md5(concat_ws(' ', extract(epoch FROM created_at), state, reason, ` + stepsTaken + `)), 12) END AS version
		FROM (SELECT *, ` + schema.TaskState + ` AS shown_state FROM {schema}.task_pending) p`,
	hasKey: `key = ?::text`,
	columns: `subject, attempts, priority, abandoning, discarding, aside, envelope IS NULL,
		NOT aside AND EXISTS (SELECT FROM {schema}.journal_effects e WHERE ` + effectOfTask + ` AND e.state || '' IN ('calling', 'unknown')
			AND NOT ` + journal.IsAbsentByNow + ` OFFSET 0),
		state = 'conflict' AND EXISTS (SELECT FROM {schema}.task_keys WHERE ` + schema.KeyRange("id", "v.key") + ` AND ` + ofTasksHop + ` OFFSET 0),
		updated_at, CASE WHEN ` + schema.GoesOn + ` THEN due_at END, coalesce(octet_length(payload), 0), stream, stream_seq,
		coalesce((SELECT string_agg(e.name || ' (' || e.label || CASE e.state WHEN 'done' THEN ')' ELSE ') if it happened' END, ', ' ORDER BY e.created_at) FROM {schema}.journal_effects e
			WHERE NOT v.aside AND e.id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects WHERE ` + ofTasksKey + `) || ` + journal.ForeignCalls("v.id") + `)
				AND ` + mayStand + `), ''),
		CASE WHEN behind THEN (SELECT json_build_object('key', key, 'state', ` + schema.TaskState + `, 'reason', reason)::text FROM {schema}.task_pending
			WHERE track = v.track ORDER BY position, rank, serial LIMIT 1) END`,
	bodies:      [2]string{"envelope", "payload"},
	hasEnvelope: true,
	scan: func(rows pgx.Rows) (*Task, error) {
		t := new(Task)
		var envelope, head []byte
		err := rows.Scan(&t.id, &t.Ref, &t.Consumer, &t.Scope, &t.Key, &t.Hop, &t.State, &t.Reason, &t.CreatedAt, &t.Error,
			&t.Subject, &t.Attempts, &t.Priority, &t.Abandoning, &t.discarding, &t.aside, &t.request, &t.inDoubt, &t.keyTaken,
			&t.UpdatedAt, pg.NullTime(&t.DueAt), &t.size, &t.stream, &t.sequence, &t.standing, &head, &envelope, &t.Payload)
		if err == nil && head != nil {
			err = json.Unmarshal(head, &t.Behind)
		}
		var stored schema.Message
		_ = stored.OpenEnvelope(envelope) // A task with a damaged one must still be listed, to be discarded.
		t.Header, t.Actions = stored.Header, allowed(t, taskRefusal, Redrive, Abandon, Discard)
		return t, err
	},
	locks: []string{
		`SELECT FROM {schema}.task_keys WHERE id = ANY ($1::uuid[]) ORDER BY id FOR UPDATE`,
		`SELECT FROM {schema}.task_pending WHERE id = ANY ($1::uuid[]) ORDER BY id FOR UPDATE`,
	},
}

// stepsTaken changes when the key of the task p makes a call that may stand, begins a wait, or is sent a signal.
const stepsTaken = `(SELECT count(*) FROM {schema}.journal_effects WHERE key = p.key AND scope = p.scope AND state || '' IN ('calling', 'unknown', 'done')),
	(SELECT count(*) FROM {schema}.journal_waits WHERE key = p.key AND scope = p.scope),
	(SELECT count(*) FROM {schema}.journal_answers WHERE key = p.key AND scope = p.scope AND kind <> 'child' AND state = 'given')`

const ofTasksKey = `key = v.key AND scope = v.scope AND consumer || '' = v.consumer`

const ofTasksHop = ofTasksKey + ` AND hop = v.hop`

// effectOfTask is true of an effect e that the task v has called last, under any key.
var effectOfTask = `e.id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects WHERE ` + ofTasksHop + `) || ` + journal.ForeignCalls("v.id") + `)`

// needsHook is true of a task p whose discard is left to a worker.
const needsHook = `(NOT p.aside AND NOT p.discarding AND p.envelope IS NOT NULL AND p.consumer = ANY ((SELECT hooked FROM {schema}.task_roster)::text[]))`

// queueRedrive makes locked tasks due, each at its time or at the deadline of a wait. A task that kept the reason
// no_handler would be dead again without its grace period.
func queueRedrive(b *pg.Batch, ids []pg.ID, due []time.Time) {
	b.Queue(`UPDATE {schema}.task_pending p SET `+schema.Afresh+`, due_at = `+journal.DueWithWaits("r.due", "p.waits")+`,
			reason = CASE WHEN reason = 'no_handler' THEN '' ELSE reason END
		FROM unnest($1::uuid[], $2::timestamptz[]) AS r(id, due) WHERE p.id = r.id AND p.id = ANY ($1::uuid[])`, pg.IDArgs(ids), pg.TimeArgs(due))
}

// queueAbandon has a worker undo the effects of locked tasks, and end them.
func queueAbandon(b *pg.Batch, ids []pg.ID, why string) {
	b.Queue(`UPDATE {schema}.task_pending SET `+schema.Afresh+`, due_at = now(), abandoning = true, discarding = false, reason = 'abandoning', error = $2::text
		WHERE id = ANY ($1::uuid[])`, pg.IDArgs(ids), why)
}

// queueDiscard ends locked tasks, and tells their parents. Their look-alikes are
// rejected, if nothing is left to call them. A task whose consumer has an OnEnd
// hook is made due instead, for a worker to end. Discarding it again ends it here,
// which is the way out if the hook keeps failing.
func queueDiscard(b *pg.Batch, ids []pg.ID, why string) {
	b.Queue(`WITH settled AS (UPDATE {schema}.journal_answers SET state = 'discarded', error = $2::text, settled_at = clock_timestamp()
		WHERE state = 'open' AND id = ANY (ARRAY(SELECT a.id FROM {schema}.task_pending p, {schema}.task_keys k, LATERAL (
			SELECT id FROM {schema}.journal_answers WHERE key = k.parent AND scope = k.scope AND child = k.key OFFSET 0) a
			WHERE p.id = ANY ($1::uuid[]) AND k.id = p.id AND NOT `+needsHook+`)) RETURNING waiters) `+journal.WakeWaiters, pg.IDArgs(ids), why)
	b.Queue(`WITH asked AS (UPDATE {schema}.task_pending p SET `+schema.Afresh+`, due_at = now(), waits = NULL, discarding = true, reason = 'discarding', error = $2::text
			WHERE id = ANY ($1::uuid[]) AND `+needsHook+` RETURNING id, aside, consumer, scope, key, hop),
		gone AS (DELETE FROM {schema}.task_pending p WHERE id = ANY ($1::uuid[]) AND NOT `+needsHook+`
			RETURNING id, aside, consumer, scope, key, hop, attempts, track, position, behind),
		vacated AS (`+schema.LeaveVacancies("gone")+`),
		ended AS (UPDATE {schema}.task_keys k SET outcome = 'discarded', attempts = v.attempts, finished_at = now(), last_seen = greatest(last_seen, now())
			FROM gone v WHERE k.id = v.id AND k.id = ANY ($1::uuid[]) AND NOT v.aside AND k.outcome IS NULL)
		UPDATE {schema}.journal_effects SET state = 'rejected', error = $2::text, `+effectChanged+` WHERE state || '' = 'held' AND id = ANY (ARRAY(
			SELECT e.id FROM (TABLE asked UNION ALL SELECT id, aside, consumer, scope, key, hop FROM gone) v, LATERAL (SELECT id FROM {schema}.journal_effects e WHERE `+effectOfTask+`
				AND NOT `+neededElsewhere+` OFFSET 0) e WHERE NOT v.aside))`,
		pg.IDArgs(ids), why)
}

// neededElsewhere is true of an effect e that an unfinished task, other than those in $1,
// shares with the task v through semel.WithKey.
const neededElsewhere = `EXISTS (SELECT FROM {schema}.task_pending WHERE id <> ALL ($1::uuid[]) AND id = ANY (ARRAY(
	SELECT task FROM {schema}.journal_effect_callers WHERE effect = e.id
	UNION ALL SELECT id FROM {schema}.task_pending WHERE key = e.key AND scope = e.scope AND NOT aside AND e.key <> v.key)))`
