package store

import (
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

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

// PutPending writes p. It replaces a row only if that has the lease over, and
// never replaces a stored message. If written is not nil, it is told whether
// the row was written.
func (b *Batch) PutPending(consumer string, p *Pending, over ID, written *bool) {
	var envelope []byte
	if !p.Request {
		envelope = p.Message.envelope()
	}
	q := b.queue(`INSERT INTO {schema}.pending AS p (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls,
			crashes, abandoning, token, due_at, subject, envelope, payload, stream, stream_seq, stored_at)
		VALUES ($1::uuid, $2::boolean, $3::text, $4::text, $5::text, $6::text, $7::text, $8::text, $9::text, $10::int, $11::int,
			$12::int, $13::boolean, $14::uuid, CASE WHEN $7::text IN ('running', 'retrying') THEN clock_timestamp() + $15::interval END,
			$16::text, $17::bytea, $18::bytea, $19::text, $20::bigint, $21::timestamptz)
		ON CONFLICT (id) DO UPDATE SET state = excluded.state, reason = excluded.reason, error = excluded.error,
			attempts = excluded.attempts, stalls = excluded.stalls, crashes = excluded.crashes, abandoning = excluded.abandoning,
			token = excluded.token, due_at = excluded.due_at, updated_at = now(),
			envelope = coalesce(p.envelope, excluded.envelope), payload = coalesce(p.payload, excluded.payload),
			subject = CASE WHEN p.envelope IS NULL THEN excluded.subject ELSE p.subject END
		WHERE p.token = $22::uuid`,
		p.ID.arg(), p.Aside, consumer, p.Scope, p.Key, p.Hop, string(p.State), string(p.Reason),
		text.Clip(p.Error, MaxError), p.Attempts, p.Stalls, p.Crashes, p.Abandoning, p.Token.arg(), p.DueIn,
		text.Safe(p.Message.Subject), envelope, p.Message.Payload, p.Message.Stream, int64(p.Message.Sequence),
		timeArg(p.Message.StoredAt), over.arg())
	if written != nil {
		q.Exec(affected(written))
	}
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

// EndLease removes a leased task's row, or fails the transaction with
// CodeLeaseLost. It is a write, and goes last: a read would let a stale holder
// commit. It also starts the key's retention from now.
func (b *Batch) EndLease(id, token ID) {
	b.queue(`WITH ended AS (DELETE FROM {schema}.pending WHERE id = $1::uuid AND token = $2::uuid RETURNING id),
		seen AS (UPDATE {schema}.keys SET last_seen = now() WHERE id = $1::uuid AND last_seen < now())
		SELECT CASE WHEN EXISTS (SELECT FROM ended) THEN true ELSE {schema}.fail('`+CodeLeaseLost+`') END`, id.arg(), token.arg())
}
