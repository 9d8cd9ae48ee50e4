package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/text"
)

// Floor is where a stream stood before a message was first published to it.
// Times are the broker's, in nanoseconds since 1970.
type Floor struct {
	Stream   string // empty: the message has never been published
	Created  int64
	Sequence uint64
	Time     int64
}

// Outgoing is a row of the outbox.
type Outgoing struct {
	ID          ID
	Consumer    string
	Identity    semel.Identity // Root is in the header only
	Message     Message
	OrderingKey string
	Delay       time.Duration

	Token    ID // set, with the floor, on a row that is enqueued already claimed
	Floor    Floor
	Failures int
}

var enqueue = newBulk(2, `id uuid, delay bigint, token uuid, floor_stream text, floor_created bigint, floor_seq bigint,
	floor_time bigint, consumer text, scope text, key text, hop text, parent text, subject text, ordering_key text,
	envelope bytea, payload bytea`, `
	INSERT INTO {schema}.outbox (id, not_before, due_at, token, floor_stream, floor_created, floor_seq, floor_time,
		consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload)
	SELECT id, clock_timestamp() + delay * interval '1 microsecond',
		clock_timestamp() + CASE WHEN token IS NULL THEN delay * interval '1 microsecond' ELSE $1::interval END,
		token, nullif(floor_stream, ''), floor_created, floor_seq, floor_time,
		consumer, scope, key, hop, parent, subject, nullif(ordering_key, ''), envelope, payload
	FROM {rows}`)

func outgoingID(o *Outgoing) pgtype.UUID { return o.ID.arg() }

func floorColumns(rows []*Outgoing) []any {
	return []any{
		column(rows, func(o *Outgoing) string { return o.Floor.Stream }),
		column(rows, func(o *Outgoing) int64 { return o.Floor.Created }),
		column(rows, func(o *Outgoing) int64 { return int64(o.Floor.Sequence) }),
		column(rows, func(o *Outgoing) int64 { return o.Floor.Time }),
	}
}

// Enqueue inserts rows in order. Those with a token are claimed for lease.
func (b *Batch) Enqueue(rows []*Outgoing, lease time.Duration) {
	args := append(make([]any, 0, 17), lease, column(rows, outgoingID),
		column(rows, func(o *Outgoing) int64 { return o.Delay.Microseconds() }),
		column(rows, func(o *Outgoing) pgtype.UUID { return o.Token.arg() }))
	b.queue(enqueue.of(len(rows)), append(append(args, floorColumns(rows)...),
		column(rows, func(o *Outgoing) string { return o.Consumer }),
		column(rows, func(o *Outgoing) string { return o.Identity.Scope }),
		column(rows, func(o *Outgoing) string { return o.Identity.Key }),
		column(rows, func(o *Outgoing) string { return o.Identity.Hop }),
		column(rows, func(o *Outgoing) string { return o.Identity.Parent }),
		column(rows, func(o *Outgoing) string { return o.Message.Subject }),
		column(rows, func(o *Outgoing) string { return o.OrderingKey }),
		column(rows, func(o *Outgoing) []byte { return o.Message.envelope() }),
		column(rows, func(o *Outgoing) []byte { return notNull(o.Message.Payload) }))...)
}

// Sent says where a message is stored.
type Sent struct {
	Row        *Outgoing
	Stream     string
	Sequence   uint64
	Unverified bool
}

// That a message is stored is a fact, so no token is asked for.
var markSent = newBulk(1, `id uuid, stream text, stream_seq bigint, unverified boolean`, `
	WITH sent AS (DELETE FROM {schema}.outbox o USING {rows} WHERE o.id = r.id RETURNING o.*, r.stream, r.stream_seq, r.unverified)
	INSERT INTO {schema}.outbox_sent (id, seq, created_at, stream, stream_seq, unverified, consumer, scope, key, hop, parent,
		subject, ordering_key, envelope, payload)
	SELECT id, seq, created_at, stream, stream_seq, unverified, consumer, scope, key, hop, parent,
		subject, ordering_key, envelope, payload FROM sent`)

// Unsent says why a claimed message is given back.
type Unsent struct {
	Row *Outgoing
	// Reason is empty if the message itself is not to blame.
	Reason  Reason
	Error   string
	RetryIn time.Duration
	// Untouched means that no copy has ever left a relay, or that the only one
	// was refused. The floor is dropped then, and only then.
	Untouched bool
}

var markUnsent = newBulk(1, `id uuid, token uuid, reason text, error text, retry_in bigint, untouched boolean`, `
	UPDATE {schema}.outbox o SET token = NULL, due_at = clock_timestamp() + r.retry_in * interval '1 microsecond',
		failures = o.failures + (r.reason <> '')::int,
		reason = coalesce(nullif(r.reason, ''), o.reason), error = coalesce(nullif(r.error, ''), o.error),
		floor_stream = CASE WHEN NOT r.untouched THEN o.floor_stream END
	FROM {rows} WHERE o.id = r.id AND o.token = r.token`)

// SettleOutgoing moves sent messages to outbox_sent and gives back the rest.
func (s *Store) SettleOutgoing(ctx context.Context, sent []Sent, unsent []Unsent) error {
	return s.do(ctx, func(b *Batch) {
		if len(sent) > 0 {
			b.queue(markSent.of(len(sent)),
				column(sent, func(s Sent) pgtype.UUID { return s.Row.ID.arg() }),
				column(sent, func(s Sent) string { return s.Stream }),
				column(sent, func(s Sent) int64 { return int64(s.Sequence) }),
				column(sent, func(s Sent) bool { return s.Unverified }))
		}
		if len(unsent) > 0 {
			b.queue(markUnsent.of(len(unsent)),
				column(unsent, func(u Unsent) pgtype.UUID { return u.Row.ID.arg() }),
				column(unsent, func(u Unsent) pgtype.UUID { return u.Row.Token.arg() }),
				column(unsent, func(u Unsent) string { return string(u.Reason) }),
				column(unsent, func(u Unsent) string { return text.Clip(u.Error, MaxError) }),
				column(unsent, func(u Unsent) int64 { return u.RetryIn.Microseconds() }),
				column(unsent, func(u Unsent) bool { return u.Untouched }))
		}
		var ordered []*Outgoing
		for _, s := range sent {
			if s.Row.OrderingKey != "" {
				ordered = append(ordered, s.Row)
			}
		}
		b.WakeNextInOrder(ordered)
	})
}

var wakeNext = newBulk(1, `scope text, ordering_key text`, `
	UPDATE {schema}.outbox SET due_at = not_before WHERE token IS NULL AND reason IS NULL AND id = ANY (ARRAY(
		SELECT (SELECT id FROM {schema}.outbox WHERE scope = k.scope AND ordering_key = k.ordering_key ORDER BY seq LIMIT 1)
		FROM (SELECT DISTINCT * FROM {rows}) k))`)

// WakeNextInOrder makes due the messages that waited behind the given ones,
// which have left the outbox.
func (b *Batch) WakeNextInOrder(gone []*Outgoing) {
	if len(gone) > 0 {
		b.queue(wakeNext.of(len(gone)),
			column(gone, func(o *Outgoing) string { return o.Identity.Scope }),
			column(gone, func(o *Outgoing) string { return o.OrderingKey }))
	}
}

// PurgeSent deletes up to limit messages sent longer ago than keep.
func (s *Store) PurgeSent(ctx context.Context, keep time.Duration, limit int) (deleted int, err error) {
	err = s.do(ctx, func(b *Batch) {
		b.queue(`DELETE FROM {schema}.outbox_sent WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.outbox_sent WHERE created_at < now() - $1::interval AND sent_at < now() - $1::interval
			ORDER BY created_at LIMIT $2::int FOR UPDATE SKIP LOCKED))`, keep, limit).Exec(most(&deleted))
	})
	return deleted, err
}
