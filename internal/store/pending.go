package store

import (
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/text"
)

// MaxError is the most bytes of an error's text that are stored.
const MaxError = 4096

// MaxValue is the most bytes in a result, a memo, or an effect's input or output.
const MaxValue = 8 << 20

// Progress is what an unfinished task has been through.
type Progress struct {
	Reason     Reason
	Error      string
	Attempts   int
	Stalls     int
	Crashes    int
	Abandoning bool
	// Discarding is set if an operator has asked that the task be ended as it is.
	Discarding bool
}

// Pending is an unfinished task.
type Pending struct {
	ID              ID
	Aside           bool
	Scope, Key, Hop string
	State           State
	Progress
	Token ID
	// DueIn is the time left to the next run or to the lease's end.
	DueIn time.Duration
	// Request is set if there is no message, so that only a caller can retry.
	Request bool
	Message Message
	// Unreadable says why Message has no headers, and perhaps the wrong subject.
	Unreadable error
	// Cancelled is the reason, if the task's key is cancelled.
	Cancelled string
}

const progressColumns = `p.reason, p.error, p.attempts, p.stalls, p.abandoning, p.discarding`

func (p *Progress) targets() []any {
	return []any{&p.Reason, &p.Error, &p.Attempts, &p.Stalls, &p.Abandoning, &p.Discarding, &p.Crashes}
}

// ReadPending reads the rows that exist, without their messages. A row that is
// locked can be neither taken nor renewed by anyone else.
func (b *Batch) ReadPending(ids []ID, lock bool, into map[ID]*Pending) {
	// A row at a time, so by index whatever the table held when this was planned.
	const statement = `SELECT p.id, p.state, p.token, coalesce(p.due_at - clock_timestamp(), '0'), p.envelope IS NULL, ` + progressColumns + `, p.crashes
		FROM unnest($1::uuid[]) AS wanted(id), LATERAL (SELECT * FROM {schema}.pending WHERE id = wanted.id OFFSET 0`
	sql := statement + `) p`
	if lock {
		sql = statement + ` FOR UPDATE) p`
	}
	each(b.queue(sql, idArgs(ids)),
		func(rows pgx.Rows) error {
			p := new(Pending)
			err := rows.Scan(append([]any{&p.ID, &p.State, &p.Token, &p.DueIn, &p.Request}, p.targets()...)...)
			into[p.ID] = p
			return err
		})
}

// PendingWrite is a row of pending to write.
type PendingWrite struct {
	*Pending
	// Over is the lease that the row must have, if it exists.
	Over ID
	// Written is the answer.
	Written bool
}

var putPending = newBulk(2, `id uuid, aside boolean, scope text, key text, hop text, state text, reason text, error text,
	attempts int, stalls int, crashes int, abandoning boolean, token uuid, due_in bigint, subject text, envelope bytea, payload bytea,
	stream text, stream_seq bigint, stored_at timestamptz, replaces uuid`, `
	WITH r AS NOT MATERIALIZED (SELECT * FROM {rows})
	INSERT INTO {schema}.pending AS p (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls,
		crashes, abandoning, token, due_at, subject, envelope, payload, stream, stream_seq, stored_at)
	SELECT id, aside, $1::text, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning, token,
		CASE WHEN state IN ('running', 'retrying') THEN clock_timestamp() + due_in * interval '1 microsecond' END,
		subject, envelope, payload, stream, stream_seq, stored_at FROM r
	ON CONFLICT (id) DO UPDATE SET state = excluded.state, reason = excluded.reason, error = excluded.error,
		attempts = excluded.attempts, stalls = excluded.stalls, crashes = excluded.crashes, abandoning = excluded.abandoning,
		token = excluded.token, due_at = excluded.due_at, updated_at = now(),
		envelope = coalesce(p.envelope, excluded.envelope), payload = coalesce(p.payload, excluded.payload),
		subject = CASE WHEN p.envelope IS NULL THEN excluded.subject ELSE p.subject END,
		stream = CASE WHEN p.envelope IS NULL THEN excluded.stream ELSE p.stream END,
		stream_seq = CASE WHEN p.envelope IS NULL THEN excluded.stream_seq ELSE p.stream_seq END,
		stored_at = CASE WHEN p.envelope IS NULL THEN excluded.stored_at ELSE p.stored_at END
	WHERE p.token = (SELECT replaces FROM r WHERE r.id = p.id)
	RETURNING id`)

// PutPending writes rows. It never replaces a stored message.
func (b *Batch) PutPending(consumer string, rows ...*PendingWrite) {
	q := b.queue(putPending.of(len(rows)), consumer,
		column(rows, func(p *PendingWrite) pgtype.UUID { return p.ID.arg() }),
		column(rows, func(p *PendingWrite) bool { return p.Aside }),
		column(rows, func(p *PendingWrite) string { return p.Scope }),
		column(rows, func(p *PendingWrite) string { return p.Key }),
		column(rows, func(p *PendingWrite) string { return p.Hop }),
		column(rows, func(p *PendingWrite) string { return string(p.State) }),
		column(rows, func(p *PendingWrite) string { return string(p.Reason) }),
		column(rows, func(p *PendingWrite) string { return text.Clip(p.Error, MaxError) }),
		column(rows, func(p *PendingWrite) int { return p.Attempts }),
		column(rows, func(p *PendingWrite) int { return p.Stalls }),
		column(rows, func(p *PendingWrite) int { return p.Crashes }),
		column(rows, func(p *PendingWrite) bool { return p.Abandoning }),
		column(rows, func(p *PendingWrite) pgtype.UUID { return p.Token.arg() }),
		column(rows, func(p *PendingWrite) int64 { return p.DueIn.Microseconds() }),
		column(rows, func(p *PendingWrite) string { return text.Safe(p.Message.Subject) }),
		column(rows, (*PendingWrite).envelope),
		column(rows, func(p *PendingWrite) []byte { return p.Message.Payload }),
		column(rows, func(p *PendingWrite) string { return p.Message.Stream }),
		column(rows, func(p *PendingWrite) int64 { return int64(p.Message.Sequence) }),
		column(rows, func(p *PendingWrite) pgtype.Timestamptz { return timeArg(p.Message.StoredAt) }),
		column(rows, func(p *PendingWrite) pgtype.UUID { return p.Over.arg() }))
	returnedIDs(q, func(written map[ID]bool) {
		for _, p := range rows {
			p.Written = written[p.ID]
		}
	})
}

func (p *PendingWrite) envelope() []byte {
	if p.Request {
		return nil
	}
	return p.Message.envelope()
}

func affected(changed *bool) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		*changed = tag.RowsAffected() > 0
		return nil
	}
}

// LogAttempt adds p, as it was just written, to its task's history.
func (b *Batch) LogAttempt(id ID) {
	b.queue(`INSERT INTO {schema}.attempts (task, consumer, scope, key, hop, attempt, state, reason, error)
		SELECT id, consumer, scope, key, hop, attempts, state, reason, error FROM {schema}.pending WHERE id = $1::uuid`, id.arg())
}
