package message

import (
	"maps"
	"slices"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// LogPlace is where a worker's commit appends a message. It is zero for a row of the outbox.
type LogPlace struct{ Log, N int64 }

// Logged reports whether the message is committed to a log.
func (o *Outgoing) Logged() bool { return o.Place.Log != 0 }

// AppendToLog writes messages to the log $1, and fails if that has been taken over.
var AppendToLog = pg.NewBulk(`
	INSERT INTO {schema}.relay_log (log, n, id, floor_stream, floor_created, floor_seq, floor_time,
		consumer, scope, key, hop, parent, subject, payload, needs_listener, envelope)
	SELECT $1::bigint, n, id, floor_stream, floor_created, floor_seq, floor_time,
		consumer, scope, key, hop, parent, subject, payload, needs_listener, envelope
	FROM {rows} WHERE coalesce((SELECT true FROM {schema}.relay_logs WHERE id = $1::bigint AND NOT closed), {schema}.fail('`+pg.CodeLogClosed+`'))`,
	slices.Concat(PositionColumns, contentColumns, []pg.Column[*Outgoing]{
		pg.Bigint("n", func(o *Outgoing) int64 { return o.Place.N }),
		pg.Bytes("envelope", (*Outgoing).shortEnvelope),
	})...)

// shortEnvelope leaves out the subject, and the parts of the identity that have columns.
// They would be over a third of an ordinary row.
func (o *Outgoing) shortEnvelope() []byte {
	short := schema.Message{Header: maps.Clone(o.Message.Header)}
	for _, name := range [...]string{semel.HeaderKey, semel.HeaderScope, semel.HeaderHop, semel.HeaderParent} {
		delete(short.Header, name)
	}
	return short.Envelope()
}

// OpenEnvelope sets the subject and the headers of a row whose columns have been read.
// A row that began in a log keeps its short envelope.
func (o *Outgoing) OpenEnvelope(envelope []byte) error {
	subject := o.Message.Subject
	if err := o.Message.OpenEnvelope(envelope); err != nil || o.Message.Subject != "" {
		return err
	}
	stored, _ := semel.FromHeader(o.Message.Header) // It has no key.
	id := o.Identity
	id.Root, o.Message.Subject = stored.Root, subject
	id.SetHeader(o.Message.Header)
	return nil
}

// HasUnsent is true if an unsent message has this key, or this parent, in a scope. Those in
// the logs have no index by key. They are few: no more than the relays hold in memory.
func HasUnsent(column, scope, key string) string {
	return `(EXISTS (SELECT FROM {schema}.relay_outbox o WHERE o.` + column + ` = ` + key + ` AND o.scope || '' = ` + scope + ` OFFSET 0)
		OR (` + scope + `, ` + key + `) IN (SELECT scope, ` + column + ` FROM {schema}.relay_logged))`
}

// LogMark is the number up to which a log's messages are sent.
func LogMark(log string) string {
	return `coalesce((SELECT upto FROM {schema}.relay_marks WHERE log = ` + log + ` ORDER BY upto DESC LIMIT 1), 0)`
}
