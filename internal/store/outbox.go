package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
)

// StreamPosition is where a stream stood at some moment. Times are the broker's,
// in nanoseconds since 1970. The outbox has it in the columns named floor_.
type StreamPosition struct {
	Stream   string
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
	// NeedsListener keeps the message in the outbox while its stream would drop it
	// for want of a consumer. A handoff needs one whether or not this is set.
	NeedsListener bool

	Token ID // set, with SearchFrom, on a row that is enqueued already claimed
	// SearchFrom is where the stream stood before the message was first published,
	// so any copy lies after it. It is zero if the message has never been published.
	SearchFrom StreamPosition
	// Bundle is set if it is enqueued in one, or carries one.
	Bundle *Bundle

	// The rest is set only on a row that was read from the table.
	CreatedAt time.Time
	Failures  int
	// Unanswered means that an earlier copy may still be on its way to the stream.
	Unanswered bool
	// FencePassed means that the stream now refuses what earlier relays have staged.
	FencePassed bool
}

// MustBeHeard reports whether work is lost if no consumer gets the message.
func (o *Outgoing) MustBeHeard() bool {
	isHandoff := o.Identity.Hop != "" && o.Identity.Key == o.Identity.Parent
	return o.NeedsListener || isHandoff
}

var enqueue = newBulk(2, `id uuid, delay bigint, token uuid, floor_stream text, floor_created bigint, floor_seq bigint,
	floor_time bigint, consumer text, scope text, key text, hop text, parent text, subject text, ordering_key text,
	envelope bytea, payload bytea, needs_listener boolean, carries boolean`, `
	INSERT INTO {schema}.outbox (id, not_before, due_at, token, floor_stream, floor_created, floor_seq, floor_time,
		consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload, needs_listener, carries)
	SELECT id, clock_timestamp() + delay * interval '1 microsecond',
		clock_timestamp() + CASE WHEN token IS NULL THEN delay * interval '1 microsecond' ELSE $1::interval END,
		token, nullif(floor_stream, ''), floor_created, floor_seq, floor_time,
		consumer, scope, key, hop, parent, subject, nullif(ordering_key, ''), envelope, payload, needs_listener, carries
	FROM {rows}`)

// ofRows joins the outbox o to the rows r of a bulk statement, which must be sent by
// joinOutbox. The outbox often looks empty to the planner while it is full of rows that
// are gone. With a plain join it would read them all, or read r once for each row of o.
const ofRows = `o.id = r.id AND o.id = ANY (ARRAY(SELECT id FROM {rows}))`

func (b *Batch) joinOutbox(statement string, args ...any) *pgx.QueuedQuery {
	b.queue(`SELECT set_config('enable_nestloop', 'off', true)`)
	join := b.queue(statement, args...)
	b.queue(`SELECT set_config('enable_nestloop', 'on', true)`)
	return join
}

func outgoingID(o *Outgoing) pgtype.UUID { return o.ID.arg() }

func positionColumns(rows []*Outgoing) []any {
	return []any{
		column(rows, func(o *Outgoing) string { return o.SearchFrom.Stream }),
		column(rows, func(o *Outgoing) int64 { return o.SearchFrom.Created }),
		column(rows, func(o *Outgoing) int64 { return int64(o.SearchFrom.Sequence) }),
		column(rows, func(o *Outgoing) int64 { return o.SearchFrom.Time }),
	}
}

// Enqueue inserts rows in order. Those with a token are claimed for lease.
func (b *Batch) Enqueue(rows []*Outgoing, lease time.Duration) {
	var loose []*Outgoing
	for _, o := range rows {
		switch {
		case o.Bundle == nil:
			loose = append(loose, o)
		case o.Bundle.Carrier == o:
			b.enqueueBundle(o.Bundle, lease)
		}
	}
	if len(loose) > 0 {
		b.queue(enqueue.of(len(loose)), enqueueArgs(loose, lease)...)
	}
}

// enqueueParameters is how many enqueueArgs returns.
const enqueueParameters = 19

func enqueueArgs(rows []*Outgoing, lease time.Duration) []any {
	args := append(make([]any, 0, enqueueParameters+6), lease, column(rows, outgoingID),
		column(rows, func(o *Outgoing) int64 { return o.Delay.Microseconds() }),
		column(rows, func(o *Outgoing) pgtype.UUID { return o.Token.arg() }))
	return append(append(args, positionColumns(rows)...),
		column(rows, func(o *Outgoing) string { return o.Consumer }),
		column(rows, func(o *Outgoing) string { return o.Identity.Scope }),
		column(rows, func(o *Outgoing) string { return o.Identity.Key }),
		column(rows, func(o *Outgoing) string { return o.Identity.Hop }),
		column(rows, func(o *Outgoing) string { return o.Identity.Parent }),
		column(rows, func(o *Outgoing) string { return o.Message.Subject }),
		column(rows, func(o *Outgoing) string { return o.OrderingKey }),
		column(rows, func(o *Outgoing) []byte { return o.Message.envelope() }),
		column(rows, func(o *Outgoing) []byte { return notNull(o.Message.Payload) }),
		column(rows, func(o *Outgoing) bool { return o.NeedsListener }),
		column(rows, func(o *Outgoing) bool { return o.Bundle != nil }))
}

// PurgeSent deletes up to limit messages sent longer ago than keep.
func (s *Store) PurgeSent(ctx context.Context, keep time.Duration, limit int) (deleted int, err error) {
	err = s.do(ctx, func(b *Batch) {
		b.queue(unbundleOrphans)
		b.queue(`DELETE FROM {schema}.outbox_sent WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.outbox_sent WHERE created_at < now() - $1::interval AND sent_at < now() - $1::interval
			ORDER BY created_at LIMIT $2::int FOR UPDATE SKIP LOCKED))`, keep, limit).Exec(most(&deleted))
	})
	return deleted, err
}
