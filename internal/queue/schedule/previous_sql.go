package schedule

import (
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/schema"
)

func (p *previous) targets() []any {
	return []any{&p.state, &p.reason, &p.queued, &p.unsent, &p.stuck, &p.ended, &p.unread, &p.unreadByLive}
}

// takesSubject is true of a row c of schedule_consumers that gets the ticks of the schedule s.
const takesSubject = `(s.subject ~ c.stream_subjects AND s.subject ~ c.filter)`

// lastTick is the columns of a previous, for a row s. They are read by one statement, so a
// task that moves from one table to another is seen in one of them.
var lastTick = `(
	SELECT coalesce(parked.state, '') AS state, coalesce(parked.reason, '') AS reason,
		` + isQueued + ` AS queued,
		` + message.HasUnsent("key", "s.scope", "s.last_key") + ` IS TRUE AS unsent,
		coalesce((SELECT max(reason) FROM {schema}.relay_outbox o WHERE o.key = s.last_key AND o.scope || '' = s.scope), '') AS stuck,
		cardinality(ended.consumers) > 0 OR others.acked AS ended, others.unread, others.unread_by_live
	FROM (SELECT ARRAY(
			SELECT consumer FROM {schema}.task_keys k WHERE ` + schema.KeyRange("k.id", "s.last_key") + `
				AND k.key = s.last_key AND k.scope = s.scope AND k.hop = '' AND finished_at IS NOT NULL
			UNION ALL SELECT consumer ` + pendingTick + ` AND state IN ('dead', 'conflict')) AS consumers OFFSET 0) ended
		LEFT JOIN (SELECT state, reason ` + pendingTick + ` AND state NOT IN ('queued', 'dead', 'conflict') ORDER BY state <> 'held' LIMIT 1) parked ON true,
		LATERAL (SELECT count(*) FILTER (WHERE acked) > 0 AS acked, count(*) FILTER (WHERE NOT acked) > 0 AS unread,
				count(*) FILTER (WHERE NOT acked AND c.name IN (SELECT consumer FROM {schema}.upkeep_copies WHERE alive_until > now())) > 0 AS unread_by_live
			FROM {schema}.schedule_consumers c, coalesce(c.acked_until >= s.sent_by, false) AS acked
			WHERE s.last_key IS NOT NULL AND ` + takesSubject + ` AND c.name <> ALL (ended.consumers)) others)`

const pendingTick = `FROM {schema}.task_pending p WHERE p.key = s.last_key AND p.scope = s.scope AND p.hop = ''`

// isQueued is true while an ordered or fair consumer has the last tick in its queue, and has not begun it.
const isQueued = `(EXISTS (SELECT ` + pendingTick + ` AND state = 'queued' OFFSET 0)
		OR coalesce((s.scope, s.last_key) IN (SELECT scope, key FROM {schema}.queued_intake) AND s.last_key IS NOT NULL, false))`
