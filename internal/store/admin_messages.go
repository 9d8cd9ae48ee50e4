package store

import (
	"time"

	"github.com/jackc/pgx/v5"
)

// MessageRecord is a row of outbox or of outbox_sent.
type MessageRecord struct {
	Record
	Parent, Subject, OrderingKey string
	Order                        int64
	Failures                     int
	// Claimed is set while a relay has it. InDoubt is set if a copy may have
	// reached the stream.
	Claimed, InDoubt bool

	SentAt     time.Time
	Stream     string
	Sequence   uint64
	Unverified bool
	// Forgotten is set if a consumer of its stream has purged keys as new as
	// this message, and so might not know a second copy.
	Forgotten bool
	Payload   []byte
}

const (
	messageColumns = `parent, subject, coalesce(ordering_key, ''), seq, `
	messageHasKey  = `?::text IN (key, parent)`
)

func scanMessage(rows pgx.Rows) (*MessageRecord, error) {
	m := new(MessageRecord)
	return m, rows.Scan(m.targets(&m.Parent, &m.Subject, &m.OrderingKey, &m.Order, &m.Failures, &m.Claimed, &m.InDoubt,
		nullTime{&m.SentAt}, &m.Stream, &m.Sequence, &m.Unverified, &m.Forgotten, nil, &m.Payload)...)
}

// UnsentMessages is the outbox. A message that relays pass over, since its subject
// is blocked, shows as stuck for the reason that blocks it.
var UnsentMessages = &View[*MessageRecord]{
	from: `SELECT *, '' AS version, coalesce(reason, blocked_reason, '') AS shown_reason, created_at AS since_at, created_at AS changed_at,
		CASE WHEN coalesce(reason, blocked_reason) IS NOT NULL THEN 'stuck' WHEN token IS NOT NULL AND due_at > now() THEN 'sending'
			WHEN not_before > now() THEN 'delayed' ELSE 'waiting' END AS shown_state
		FROM ` + unsentMessages + ` o LEFT JOIN (` + blockedSubjects + `) blocked ON blocked_subject = subject AND due_at <= now()`,
	hasKey: messageHasKey,
	columns: messageColumns + `failures, token IS NOT NULL AND due_at > now(), floor_stream IS NOT NULL,
		NULL::timestamptz, '', 0, false, false`,
	bodies:      [2]string{"NULL", "payload"},
	scan:        scanMessage,
	hasEnvelope: true,
	locks:       []string{unbundleHaving, `SELECT FROM {schema}.outbox WHERE id = ANY ($1::uuid[]) ORDER BY seq FOR UPDATE`},
}

// SentMessages is what the outbox has kept of sent messages.
var SentMessages = &View[*MessageRecord]{
	from: `SELECT *, '' AS version, 'sent' AS shown_state, '' AS shown_reason, '' AS error, sent_at AS since_at, sent_at AS changed_at
		FROM {schema}.outbox_sent`,
	hasKey: messageHasKey,
	columns: messageColumns + `0, false, false, sent_at, stream, stream_seq, unverified,
		EXISTS (SELECT FROM {schema}.consumers c WHERE c.stream = v.stream AND c.watermark >= v.created_at)`,
	bodies:      [2]string{"NULL", "payload"},
	scan:        scanMessage,
	hasEnvelope: true,
}

// sendingTimes is when the tasks with the keys in ? committed, finished or
// dead, or sent a message from a step.
var sendingTimes = `SELECT k.finished_at FROM unnest(?::text[]) AS w(key), LATERAL (
		SELECT finished_at FROM {schema}.keys WHERE ` + keyRange("id", "w.key") + ` AND key = w.key OFFSET 0) k
	UNION SELECT at FROM {schema}.attempts WHERE key = ANY (?::text[]) AND state = 'dead'
	UNION SELECT created_at FROM {schema}.waits WHERE key = ANY (?::text[]) AND kind IN ('start', 'emit')`

// RetryOutgoing makes locked messages due. Their positions stay, so a relay still
// looks for a copy before it sends one.
func (b *Batch) RetryOutgoing(ids []ID) {
	b.queue(`UPDATE {schema}.outbox SET token = NULL, due_at = now() WHERE id = ANY ($1::uuid[])`, idArgs(ids))
}

// DropOutgoing deletes locked messages, and lets those behind them go. A handoff is then
// no longer on its way, unless a copy may be in the stream.
func (b *Batch) DropOutgoing(messages []*MessageRecord) {
	var ids []ID
	var ordered []*Outgoing
	for _, m := range messages {
		if m.Hop != "" && !m.InDoubt {
			b.queue(`UPDATE {schema}.keys k SET handed_to = array_remove(handed_to, $3::text)
				WHERE `+keyRange("k.id", "$2::text")+` AND key = $2::text AND scope = $1::text AND $3::text = ANY (handed_to)`, m.Scope, m.Key, m.Hop)
		}
		if ids = append(ids, m.ID); m.OrderingKey != "" {
			o := &Outgoing{OrderingKey: m.OrderingKey}
			o.Identity.Scope, ordered = m.Scope, append(ordered, o)
		}
	}
	b.queue(`DELETE FROM {schema}.outbox WHERE id = ANY ($1::uuid[])`, idArgs(ids))
	b.WakeNextInOrder(ordered)
}

// Republish moves sent messages back to the outbox, in their old order. Each
// gets a new id: a broker can remember an id for longer than the message, and
// would then ack a copy that it does not store.
func (b *Batch) Republish(messages []*MessageRecord) {
	var ids, fresh []ID
	var created []time.Time
	for _, m := range messages {
		ids, fresh, created = append(ids, m.ID), append(fresh, NewMessageID()), append(created, m.CreatedAt)
	}
	b.queue(`WITH lost AS (DELETE FROM {schema}.outbox_sent WHERE created_at = ANY ($3::timestamptz[]) AND id = ANY ($1::uuid[]) RETURNING *)
		INSERT INTO {schema}.outbox (id, seq, created_at, not_before, due_at, consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload)
		OVERRIDING SYSTEM VALUE
		SELECT r.fresh, seq, created_at, now(), now(), consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload
		FROM lost JOIN unnest($1::uuid[], $2::uuid[]) AS r(id, fresh) USING (id) ORDER BY seq`, idArgs(ids), idArgs(fresh), timeArgs(created))
}
