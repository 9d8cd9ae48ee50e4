package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// keyState is the outcome of the key k, or else the state of its task.
const keyState = `coalesce(outcome, (SELECT ` + schema.TaskState + ` FROM {schema}.task_pending WHERE id = k.id), 'held')`

// The statements below take the key as $1, the scope as $2 and a limit as $3. Their
// concatenations and offsets keep the planner on the indexes of keys.
var (
	withKey       = schema.KeyRange("id", "$1::text") + ` AND key = $1::text`
	queuedWithKey = `(SELECT consumer, scope, hop, ordering_key, priority, stored_at FROM {schema}.queued_intake WHERE key = $1::text AND NOT parked
		UNION ALL SELECT consumer, scope, hop, coalesce(ordering_key, ''), priority, stored_at FROM {schema}.task_pending WHERE key = $1::text AND state = 'queued') q`
)

func keysWhere(condition string) string {
	return ` FROM (SELECT * FROM {schema}.task_keys WHERE scope = $2::text AND ` + condition + ` AND ` + schema.HasArrived + ` LIMIT $3::int) k
		ORDER BY coalesce(finished_at, last_seen), id`
}

// readPart reads one part of a timeline, and notes if it had to be cut.
func readPart[T any](ctx context.Context, db *pg.DB, t *Timeline, sql string, scan func(pgx.Rows, *T) error) ([]T, error) {
	items, err := scanAll(ctx, db, scan, sql, t.Key, t.Scope, maxPart+1)
	return cut(t, items), err
}

func (t *Timeline) readReceipts(ctx context.Context, db *pg.DB) ([]Receipt, error) {
	return readPart(ctx, db, t, `SELECT consumer, hop, root, parent, `+keyState+`, attempts, duplicates, last_seen, finished_at, result,
		CASE WHEN cancelled = '' THEN 'no reason was given' ELSE coalesce(cancelled, '') END`+keysWhere(withKey),
		func(rows pgx.Rows, r *Receipt) error {
			return rows.Scan(&r.Consumer, &r.Hop, &r.Root, &r.Parent, &r.State, &r.Attempts, &r.Duplicates, &r.LastSeen, pg.NullTime(&r.FinishedAt), &r.Result, &r.Cancelled)
		})
}

// readQueueTimes has an event for each task that has left the queue, whether or not it has ended.
func (t *Timeline) readQueueTimes(ctx context.Context, db *pg.DB) ([]Event, error) {
	return readPart(ctx, db, t, `SELECT stored_at, begun_at, consumer, hop FROM {schema}.task_keys WHERE `+withKey+` AND scope = $2::text AND stored_at IS NOT NULL
		UNION ALL SELECT stored_at, created_at, consumer, hop FROM {schema}.task_pending
			WHERE key = $1::text AND scope = $2::text AND stored_at IS NOT NULL AND state <> 'queued' LIMIT $3::int`,
		func(rows pgx.Rows, e *Event) error {
			var stored time.Time
			err := rows.Scan(&stored, &e.At, &e.Consumer, &e.Hop)
			e.Kind, e.Summary, e.Seconds = "queue", "left the queue", secondsBetween(stored, e.At)
			return err
		})
}

// readChildren reads those that an inbox of this schema has.
func (t *Timeline) readChildren(ctx context.Context, db *pg.DB) ([]Child, error) {
	return readPart(ctx, db, t, `SELECT key, consumer, coalesce(subject, ''), `+keyState+keysWhere(`parent = $1::text AND parent <> '' AND key <> $1::text`),
		func(rows pgx.Rows, c *Child) error { return rows.Scan(&c.Key, &c.Consumer, &c.Subject, &c.State) })
}

func (t *Timeline) readOtherScopes(ctx context.Context, db *pg.DB) ([]string, error) {
	return readPart(ctx, db, t, `SELECT scope FROM (
			SELECT scope FROM {schema}.task_keys WHERE `+withKey+` UNION SELECT scope FROM {schema}.task_pending WHERE key = $1::text
			UNION SELECT scope FROM {schema}.journal_effects WHERE key = $1::text UNION SELECT scope FROM `+queuedWithKey+`) s
		WHERE scope <> $2::text ORDER BY 1 LIMIT $3::int`,
		func(rows pgx.Rows, scope *string) error { return rows.Scan(scope) })
}

// readQueued has an event for each task in a consumer's queue that has not run yet.
func (t *Timeline) readQueued(ctx context.Context, db *pg.DB) ([]Event, error) {
	return readPart(ctx, db, t, `SELECT stored_at, now(), consumer, ordering_key, priority FROM `+queuedWithKey+` WHERE scope = $2::text
		AND NOT EXISTS (SELECT FROM {schema}.task_keys WHERE `+withKey+` AND scope = q.scope AND hop = q.hop AND consumer || '' = q.consumer
			AND `+schema.HasArrived+` OFFSET 0) ORDER BY stored_at LIMIT $3::int`,
		func(rows pgx.Rows, e *Event) error {
			var orderingKey string
			var now time.Time
			var priority int
			err := rows.Scan(&e.At, &now, &e.Consumer, &orderingKey, &priority)
			e.Seconds = secondsBetween(e.At, now)
			e.Kind, e.State, e.Summary = "task", "queued", "queued, and waits for its turn"
			if orderingKey != "" {
				e.Summary += " on the ordering key " + orderingKey
			}
			if priority != 0 {
				e.Summary += ", with priority " + strconv.Itoa(priority)
			}
			return err
		})
}

// readAttempts has an event for each of the latest times that a task was parked.
func (t *Timeline) readAttempts(ctx context.Context, db *pg.DB) ([]Event, error) {
	events, err := readPart(ctx, db, t, `SELECT at, consumer, hop, attempt, state, reason, error FROM {schema}.task_attempts
		WHERE key = $1::text AND scope = $2::text ORDER BY seq + 0 DESC LIMIT $3::int`,
		func(rows pgx.Rows, e *Event) error {
			var attempt int
			var reason string
			err := rows.Scan(&e.At, &e.Consumer, &e.Hop, &attempt, &e.State, &reason, &e.Detail)
			e.Kind, e.Summary, e.Detail = "attempt", fmt.Sprintf("parked as %s (%s)", e.State, reason), clipDetail(e.Detail)
			switch {
			case e.State == string(schema.Waiting): // No attempt has failed, and the wait has events of its own.
				e.Summary, e.Detail = "parked as waiting", ""
			case attempt > 0:
				e.Summary += fmt.Sprintf(" after attempt %d", attempt)
			}
			return err
		})
	slices.Reverse(events)
	return events, err
}

func (t *Timeline) readMemos(ctx context.Context, db *pg.DB) ([]Event, error) {
	return readPart(ctx, db, t, `SELECT created_at, coalesce(extract(epoch FROM took), 0)::float8, consumer, hop, `+memoTitle+`, substr(value, 1, `+strconv.Itoa(2*schema.MaxError)+`)
		FROM {schema}.journal_memos WHERE key = $1::text AND scope = $2::text ORDER BY created_at LIMIT $3::int`,
		func(rows pgx.Rows, e *Event) error {
			var value []byte
			err := rows.Scan(&e.At, &e.Seconds, &e.Consumer, &e.Hop, &e.Summary, &value)
			e.Kind, e.Detail = "memo", clipDetail(string(value))
			return err
		})
}

// readFailures has an event for each of the latest tries of a step that failed, if the run went on after it.
func (t *Timeline) readFailures(ctx context.Context, db *pg.DB) ([]Event, error) {
	events, err := readPart(ctx, db, t, `SELECT created_at, consumer, hop, name, substr(error, 1, `+strconv.Itoa(2*schema.MaxError)+`)
		FROM {schema}.journal_failures WHERE key = $1::text AND scope = $2::text AND state <> 'forgiven'
		ORDER BY created_at + interval '0' DESC LIMIT $3::int`,
		func(rows pgx.Rows, e *Event) error {
			var step string
			var failure []byte
			err := rows.Scan(&e.At, &e.Consumer, &e.Hop, &step, &failure)
			e.Kind, e.State, e.Summary, e.Detail = "failure", "failed", "a try of "+step+" failed", clipDetail(string(failure))
			return err
		})
	slices.Reverse(events)
	return events, err
}

// readWaits has events for the start and the end of the latest waits. Steps that
// only send a message are left out, since the message shows.
func (t *Timeline) readWaits(ctx context.Context, db *pg.DB) ([]Event, error) {
	waits, err := readPart(ctx, db, t, `SELECT consumer, hop, kind, name, created_at, deadline, ended_at, coalesce(winner, '')
		FROM {schema}.journal_waits WHERE key = $1::text AND scope = $2::text AND kind NOT IN ('start', 'emit')
		ORDER BY created_at + interval '0' DESC LIMIT $3::int`,
		func(rows pgx.Rows, events *[]Event) error {
			var w Wait
			var consumer, hop, winner string
			var ended time.Time
			err := rows.Scan(&consumer, &hop, &w.Kind, &w.Name, &w.Since, pg.NullTime(&w.Until), pg.NullTime(&ended), &winner)
			*events = w.events(consumer, hop, ended, winner)
			return err
		})
	slices.Reverse(waits)
	return slices.Concat(waits...), err
}

// readSendings has an event for each of the latest signals and cancels that the key was sent.
func (t *Timeline) readSendings(ctx context.Context, db *pg.DB) ([]Event, error) {
	events, err := readPart(ctx, db, t, `SELECT at, kind, name, receipt, detail, sender, (SELECT substr(value, 1, `+strconv.Itoa(2*schema.MaxError)+`)
			FROM {schema}.journal_answers a WHERE r.receipt IN ('stored', 'delivered') AND a.key = r.key AND a.scope = r.scope AND a.kind = r.kind AND a.name = r.name
				AND a.settled_at BETWEEN r.at - interval '5 s' AND r.at ORDER BY a.settled_at DESC LIMIT 1)
		FROM {schema}.task_receipts r
		WHERE key = $1::text AND scope = $2::text ORDER BY seq + 0 DESC LIMIT $3::int`,
		func(rows pgx.Rows, e *Event) error {
			var name string
			var payload []byte
			err := rows.Scan(&e.At, &e.Kind, &name, &e.State, &e.Detail, &e.Sender, &payload)
			e.Summary, e.Detail = strings.TrimSpace(e.Kind+" "+name)+": "+e.State, cmp.Or(clipDetail(string(payload)), text.Clip(e.Detail, schema.MaxError))
			return err
		})
	slices.Reverse(events)
	return events, err
}
