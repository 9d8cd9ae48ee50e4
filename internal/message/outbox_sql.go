package message

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// StreamPosition is where a stream stood at some moment. Times are the broker's,
// in nanoseconds since 1970. The outbox has it in the columns named floor_.
type StreamPosition struct {
	Stream   string
	Created  int64
	Sequence uint64
	Time     int64
}

// Outgoing is a row of the outbox, or of a worker's log.
type Outgoing struct {
	ID          pg.ID
	Consumer    string
	Identity    semel.Identity // Root is in the header only
	Message     schema.Message
	OrderingKey string
	Delay       time.Duration
	// NeedsListener keeps the message in the outbox while its stream would drop it
	// for want of a consumer. A handoff needs one whether or not this is set.
	NeedsListener bool

	Token pg.ID // the claim of the relay that has it
	// SearchFrom is where the stream stood before the message was first published,
	// so any copy lies after it. It is zero if the message has never been published.
	SearchFrom StreamPosition
	// Place is set, with Token and SearchFrom, if a worker's relay is to publish it from memory.
	Place LogPlace

	// The rest is set only on a row that was read from the table.
	Seq       int64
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

// PositionColumns is a row's id and its SearchFrom.
var PositionColumns = []pg.Column[*Outgoing]{
	pg.UUID("id", func(o *Outgoing) pg.ID { return o.ID }),
	pg.Text("floor_stream", func(o *Outgoing) string { return o.SearchFrom.Stream }),
	pg.Bigint("floor_created", func(o *Outgoing) int64 { return o.SearchFrom.Created }),
	pg.Bigint("floor_seq", func(o *Outgoing) uint64 { return o.SearchFrom.Sequence }),
	pg.Bigint("floor_time", func(o *Outgoing) int64 { return o.SearchFrom.Time }),
}

// contentColumns is what the outbox and the logs store alike.
var contentColumns = []pg.Column[*Outgoing]{
	pg.Text("consumer", func(o *Outgoing) string { return o.Consumer }),
	pg.Text("scope", func(o *Outgoing) string { return o.Identity.Scope }),
	pg.Text("key", func(o *Outgoing) string { return o.Identity.Key }),
	pg.Text("hop", func(o *Outgoing) string { return o.Identity.Hop }),
	pg.Text("parent", func(o *Outgoing) string { return o.Identity.Parent }),
	pg.Text("subject", func(o *Outgoing) string { return o.Message.Subject }),
	pg.Bytes("payload", func(o *Outgoing) []byte { return pg.NotNull(o.Message.Payload) }),
	pg.Bool("needs_listener", func(o *Outgoing) bool { return o.NeedsListener }),
}

var insertOutgoing = pg.NewBulk(`
	INSERT INTO {schema}.relay_outbox (id, not_before, due_at, floor_created, floor_seq, floor_time,
		consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload, needs_listener)
	SELECT id, clock_timestamp() + delay * interval '1 microsecond', clock_timestamp() + delay * interval '1 microsecond', 0, 0, 0,
		consumer, scope, key, hop, parent, subject, nullif(ordering_key, ''), envelope, payload, needs_listener
	FROM {rows}`,
	slices.Concat(PositionColumns[:1], contentColumns, []pg.Column[*Outgoing]{
		pg.Bigint("delay", func(o *Outgoing) int64 { return o.Delay.Microseconds() }),
		pg.Text("ordering_key", func(o *Outgoing) string { return o.OrderingKey }),
		pg.Bytes("envelope", func(o *Outgoing) []byte { return o.Message.Envelope() }),
	})...)

// Enqueue stores a commit's messages in order: in the log if they have a place there, and otherwise in the outbox.
func Enqueue(b *pg.Batch, rows []*Outgoing) {
	var logged, others []*Outgoing
	for _, o := range rows {
		if o.Logged() {
			logged = append(logged, o)
		} else {
			others = append(others, o)
		}
	}
	if len(logged) > 0 {
		AppendToLog.Queue(b, logged, logged[0].Place.Log)
	}
	if len(others) > 0 {
		insertOutgoing.Queue(b, others)
	}
}

// NewMessageID returns 80 random bits behind the time, which keeps new rows
// together in the index.
func NewMessageID() pg.ID {
	id := pg.NewToken()
	binary.BigEndian.PutUint64(id[:], uint64(time.Now().UnixMilli())<<16|uint64(binary.BigEndian.Uint16(id[6:])))
	return id
}
