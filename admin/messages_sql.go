package admin

import (
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/relay"
	"github.com/semel/semel/internal/schema"
)

const (
	messageColumns = `parent, subject, coalesce(ordering_key, ''), seq, `
	messageHasKey  = `?::text IN (key, parent)`
)

func scanMessage(rows pgx.Rows) (*Message, error) {
	m := new(Message)
	err := rows.Scan(&m.id, &m.Ref, &m.Consumer, &m.Scope, &m.Key, &m.Hop, &m.State, &m.Reason, &m.CreatedAt, &m.Error,
		&m.Parent, &m.Subject, &m.OrderingKey, &m.order, &m.Failures, &m.claimed, &m.inDoubt,
		pg.NullTime(&m.SentAt), &m.Stream, &m.Sequence, &m.Unverified, &m.forgotten, nil, &m.Payload)
	m.Ref, m.version, _ = strings.Cut(m.Ref, "@")
	m.Actions = allowed(m, messageRefusal, Retry, Drop, Republish)
	return m, err
}

// unsentView is the outbox and the workers' logs. A message that relays pass over, since its subject
// is blocked, shows as stuck for the reason that blocks it.
var unsentView = &view[*Message]{
	from: `SELECT *, coalesce(reason, blocked_reason, '') AS version, coalesce(reason, blocked_reason, '') AS shown_reason, created_at AS since_at, created_at AS changed_at,
		CASE WHEN coalesce(reason, blocked_reason) IS NOT NULL THEN 'stuck' WHEN claimed THEN 'sending'
			WHEN not_before > now() THEN 'delayed' ELSE 'waiting' END AS shown_state
		FROM {schema}.relay_unsent o LEFT JOIN (` + relay.BlockedSubjects + `) blocked ON blocked_subject = subject AND due_at <= now() AND NOT logged`,
	hasKey: messageHasKey,
	columns: messageColumns + `failures, claimed, floor_stream IS NOT NULL,
		NULL::timestamptz, '', 0, false, false`,
	bodies:      [2]string{"NULL", "payload"},
	scan:        scanMessage,
	hasEnvelope: true,
	locks:       []string{`SELECT FROM {schema}.relay_outbox WHERE id = ANY ($1::uuid[]) ORDER BY seq FOR UPDATE`},
}

// stuckSince is when the row v of unsentView became stuck. That is not known of one that
// only shares a blocked subject.
const stuckSince = `(SELECT coalesce(stuck_at, created_at) FROM {schema}.relay_outbox WHERE id = v.id AND reason IS NOT NULL)`

// sentView is what the outbox has kept of sent messages.
var sentView = &view[*Message]{
	from: `SELECT *, '' AS version, 'sent' AS shown_state, '' AS shown_reason, '' AS error, sent_at AS since_at, sent_at AS changed_at
		FROM {schema}.relay_sent`,
	hasKey: messageHasKey,
	columns: messageColumns + `0, false, false, sent_at, stream, stream_seq, unverified,
		EXISTS (SELECT FROM {schema}.task_consumers c WHERE c.stream = v.stream AND c.watermark >= v.created_at)`,
	bodies:      [2]string{"NULL", "payload"},
	scan:        scanMessage,
	hasEnvelope: true,
	// Only a republishing changes these rows, and they are in two tables.
	locks: []string{`SELECT pg_advisory_xact_lock(hashtextextended('{schema}/republish', 0)) WHERE $1::uuid[] IS NOT NULL`},
}

// sendingTimes is when the tasks with the keys in ? committed, finished or
// dead, or sent a message from a step.
var sendingTimes = `SELECT k.finished_at FROM unnest(?::text[]) AS w(key), LATERAL (
		SELECT finished_at FROM {schema}.task_keys WHERE ` + schema.KeyRange("id", "w.key") + ` AND key = w.key OFFSET 0) k
	UNION SELECT at FROM {schema}.task_attempts WHERE key = ANY (?::text[]) AND state = 'dead'
	UNION SELECT created_at FROM {schema}.journal_waits WHERE key = ANY (?::text[]) AND kind IN ('start', 'emit')`

// retryOutgoing makes locked messages due. Their positions stay, so a relay still
// looks for a copy before it sends one.
func retryOutgoing(b *pg.Batch, ids []pg.ID) {
	b.Queue(`UPDATE {schema}.relay_outbox SET token = NULL, due_at = now() WHERE id = ANY ($1::uuid[])`, pg.IDArgs(ids))
}

// dropOutgoing deletes locked messages, and lets those behind them go. A handoff is then
// no longer on its way, unless a copy may be in the stream.
func dropOutgoing(b *pg.Batch, messages []*Message) {
	var ids []pg.ID
	var ordered []*message.Outgoing
	for _, m := range messages {
		if m.Hop != "" && !m.inDoubt {
			b.Queue(`UPDATE {schema}.task_keys k SET handed_to = array_remove(handed_to, $3::text)
				WHERE `+schema.KeyRange("k.id", "$2::text")+` AND key = $2::text AND scope = $1::text AND $3::text = ANY (handed_to)`, m.Scope, m.Key, m.Hop)
		}
		if ids = append(ids, m.id); m.OrderingKey != "" {
			o := &message.Outgoing{OrderingKey: m.OrderingKey}
			o.Identity.Scope, ordered = m.Scope, append(ordered, o)
		}
	}
	b.Queue(`DELETE FROM {schema}.relay_outbox WHERE id = ANY ($1::uuid[])`, pg.IDArgs(ids))
	relay.WakeNextInOrder(b, ordered)
}

// queueRepublish moves sent messages back to the outbox, in their old order. Each
// gets a new id: a broker can remember an id for longer than the message, and
// would then ack a copy that it does not store. A child that a task awaits needs a listener again.
func queueRepublish(b *pg.Batch, messages []*Message) {
	var ids, fresh []pg.ID
	var created []time.Time
	for _, m := range messages {
		ids, fresh, created = append(ids, m.id), append(fresh, message.NewMessageID()), append(created, m.CreatedAt)
	}
	const chosen = ` WHERE created_at = ANY ($3::timestamptz[]) AND id = ANY ($1::uuid[]) RETURNING id, created_at, consumer, scope, key, hop, parent, subject, envelope, payload`
	b.Queue(`WITH kept AS (DELETE FROM {schema}.relay_outbox_sent`+chosen+`, seq, ordering_key),
			logged AS (DELETE FROM {schema}.relay_log`+chosen+`, n, NULL::text),
			lost AS (TABLE kept UNION ALL TABLE logged)
		INSERT INTO {schema}.relay_outbox (id, seq, created_at, not_before, due_at, consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload,
			republished, needs_listener)
		OVERRIDING SYSTEM VALUE
		SELECT r.fresh, seq, created_at, now(), now(), consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload,
			true, position($4::bytea IN envelope) > 0
		FROM lost JOIN unnest($1::uuid[], $2::uuid[]) AS r(id, fresh) USING (id) ORDER BY seq`,
		pg.IDArgs(ids), pg.IDArgs(fresh), pg.TimeArgs(created), []byte(message.HeaderAwaited))
}
