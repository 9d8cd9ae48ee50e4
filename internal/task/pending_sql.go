package task

import (
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Progress is what an unfinished task has been through.
type Progress struct {
	Reason     schema.Reason
	Error      string
	Attempts   int
	Stalls     int
	Crashes    int
	Abandoning bool
	// Discarding is set if an operator has asked that the task be ended as it is.
	Discarding bool
	// MayExpire is set if it has an expiry, and has not begun.
	MayExpire bool
}

// Pending is an unfinished task.
type Pending struct {
	ID              pg.ID
	Aside           bool
	Scope, Key, Hop string
	State           schema.State
	Progress
	Token pg.ID
	// DueIn is the time left to the next run or to the lease's end.
	DueIn time.Duration
	// Request is set if there is no message, so that only a caller can retry.
	Request bool
	Message schema.Message
	// Unreadable says why Message has no headers, and perhaps the wrong subject.
	Unreadable error
	// Cancelled is the reason, if the task's key is cancelled.
	Cancelled string
}

// ProgressColumns is the Progress of a row p, but for its crashes.
const ProgressColumns = `p.reason, p.error, p.attempts, p.stalls, p.abandoning, p.discarding, p.may_expire`

// Targets scans ProgressColumns, and then the crashes.
func (p *Progress) Targets() []any {
	return []any{&p.Reason, &p.Error, &p.Attempts, &p.Stalls, &p.Abandoning, &p.Discarding, &p.MayExpire, &p.Crashes}
}

// readPending reads the rows that exist, without their messages. A row that is
// locked can be neither taken nor renewed by anyone else.
func readPending(b *pg.Batch, ids []pg.ID, lock bool, into map[pg.ID]*Pending) {
	// A row at a time, so by index whatever the table held when this was planned. The subquery
	// hides how few the ids are, or Postgres would think it worth planning anew each time.
	const statement = `SELECT p.id, p.state, p.token, coalesce(p.due_at - clock_timestamp(), '0'), p.envelope IS NULL, ` + ProgressColumns + `, p.crashes
		FROM unnest((SELECT $1::uuid[])) AS wanted(id), LATERAL (SELECT * FROM {schema}.task_pending WHERE id = wanted.id OFFSET 0`
	sql := statement + `) p`
	if lock {
		sql = statement + ` FOR UPDATE) p`
	}
	pg.Each(b.Queue(sql, pg.IDArgs(ids)),
		func(rows pgx.Rows) error {
			p := new(Pending)
			err := rows.Scan(append([]any{&p.ID, &p.State, &p.Token, &p.DueIn, &p.Request}, p.Targets()...)...)
			into[p.ID] = p
			return err
		})
}

// PendingWrite is a row of pending to write.
type PendingWrite struct {
	*Pending
	// Over is the lease that the row must have, if it exists.
	Over pg.ID
	// From is a row that is set aside and becomes this one, if it is not zero.
	From pg.ID
	// Written is the answer.
	Written bool
}

var putPending = pg.NewBulk(`
	WITH r AS NOT MATERIALIZED (SELECT * FROM {rows})
	INSERT INTO {schema}.task_pending AS p (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls,
		crashes, abandoning, may_expire, token, due_at, subject, envelope, payload, stream, stream_seq, stored_at)
	SELECT id, aside, $1::text, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning, may_expire, token,
		CASE WHEN state IN ('running', 'retrying') THEN clock_timestamp() + due_in * interval '1 microsecond' END,
		subject, envelope, payload, stream, stream_seq, stored_at FROM r
	ON CONFLICT (id) DO UPDATE SET state = excluded.state, reason = excluded.reason, error = excluded.error,
		attempts = excluded.attempts, stalls = excluded.stalls, crashes = excluded.crashes, abandoning = excluded.abandoning,
		may_expire = excluded.may_expire, token = excluded.token, due_at = excluded.due_at, updated_at = now(),
		envelope = coalesce(p.envelope, excluded.envelope), payload = coalesce(p.payload, excluded.payload),
		subject = CASE WHEN p.envelope IS NULL THEN excluded.subject ELSE p.subject END,
		stream = CASE WHEN p.envelope IS NULL THEN excluded.stream ELSE p.stream END,
		stream_seq = CASE WHEN p.envelope IS NULL THEN excluded.stream_seq ELSE p.stream_seq END,
		stored_at = CASE WHEN p.envelope IS NULL THEN excluded.stored_at ELSE p.stored_at END
	WHERE p.token = (SELECT replaces FROM r WHERE r.id = p.id)
	RETURNING id`,
	pg.UUID("id", func(p *PendingWrite) pg.ID { return p.ID }),
	pg.Bool("aside", func(p *PendingWrite) bool { return p.Aside }),
	pg.Text("scope", func(p *PendingWrite) string { return p.Scope }),
	pg.Text("key", func(p *PendingWrite) string { return p.Key }),
	pg.Text("hop", func(p *PendingWrite) string { return p.Hop }),
	pg.Text("state", func(p *PendingWrite) string { return string(p.State) }),
	pg.Text("reason", func(p *PendingWrite) string { return string(p.Reason) }),
	pg.Text("error", func(p *PendingWrite) string { return text.Clip(p.Error, schema.MaxError) }),
	pg.Int("attempts", func(p *PendingWrite) int { return p.Attempts }),
	pg.Int("stalls", func(p *PendingWrite) int { return p.Stalls }),
	pg.Int("crashes", func(p *PendingWrite) int { return p.Crashes }),
	pg.Bool("abandoning", func(p *PendingWrite) bool { return p.Abandoning }),
	pg.Bool("may_expire", func(p *PendingWrite) bool { return p.MayExpire }),
	pg.UUID("token", func(p *PendingWrite) pg.ID { return p.Token }),
	pg.Bigint("due_in", func(p *PendingWrite) int64 { return p.DueIn.Microseconds() }),
	pg.Text("subject", func(p *PendingWrite) string { return text.Safe(p.Message.Subject) }),
	pg.Bytes("envelope", (*PendingWrite).envelope),
	pg.Bytes("payload", func(p *PendingWrite) []byte { return p.Message.Payload }),
	pg.Text("stream", func(p *PendingWrite) string { return p.Message.Stream }),
	pg.Bigint("stream_seq", func(p *PendingWrite) uint64 { return p.Message.Sequence }),
	pg.Time("stored_at", func(p *PendingWrite) time.Time { return p.Message.StoredAt }),
	pg.UUID("replaces", func(p *PendingWrite) pg.ID { return p.Over }))

// writePending writes rows. It never replaces a stored message.
func writePending(b *pg.Batch, consumer string, rows ...*PendingWrite) {
	var put []*PendingWrite
	for _, p := range rows {
		if p.From.IsZero() {
			put = append(put, p)
		} else {
			takeOverRow(b, p)
		}
	}
	if len(put) == 0 {
		return
	}
	pg.ReturnedIDs(putPending.Queue(b, put, consumer), func(written map[pg.ID]bool) {
		for _, p := range put {
			p.Written = written[p.ID]
		}
	})
}

// takeOverRow writes p over the row that has its message. If that is gone, a key would be left
// with no row, so the transaction fails. A task that stays aside leaves a row to whoever came first.
func takeOverRow(b *pg.Batch, p *PendingWrite) {
	b.Queue(`WITH changed AS (UPDATE {schema}.task_pending SET id = $2::uuid, aside = $3::boolean, scope = $4::text, key = $5::text, hop = $6::text,
				subject = $7::text, state = $8::text, reason = $9::text, error = $10::text, attempts = $11::int, stalls = $12::int, crashes = $13::int,
				abandoning = $14::boolean, may_expire = $17::boolean, token = $15::uuid, created_at = now(), updated_at = now(),
				due_at = CASE WHEN $8::text IN ('running', 'retrying') THEN clock_timestamp() + $16::interval END
			WHERE id = $1::uuid AND (state = 'queued' OR NOT $3::boolean) RETURNING id)
		SELECT CASE WHEN EXISTS (TABLE changed) THEN true WHEN $3::boolean THEN false ELSE {schema}.fail('`+pg.CodeLeaseLost+`') END`,
		p.From.Arg(), p.ID.Arg(), p.Aside, p.Scope, p.Key, p.Hop, text.Safe(p.Message.Subject), string(p.State), string(p.Reason),
		text.Clip(p.Error, schema.MaxError), p.Attempts, p.Stalls, p.Crashes, p.Abandoning, p.Token.Arg(), p.DueIn, p.MayExpire).
		QueryRow(func(row pgx.Row) error { return row.Scan(&p.Written) })
}

func (p *PendingWrite) envelope() []byte {
	if p.Request {
		return nil
	}
	return p.Message.Envelope()
}

// leaveVacancy is for a task that has been parked. If it is a head, a descendant may now take its place.
func leaveVacancy(b *pg.Batch, id pg.ID) {
	b.Queue(schema.LeaveVacancies(`(SELECT * FROM {schema}.task_pending WHERE id = $1::uuid OFFSET 0)`), id.Arg())
}

// logAttempt adds p, as it was just written, to its task's history.
func logAttempt(b *pg.Batch, id pg.ID) {
	b.Queue(`INSERT INTO {schema}.task_attempts (task, consumer, scope, key, hop, attempt, state, reason, error)
		SELECT id, consumer, scope, key, hop, attempts, state, reason, error FROM {schema}.task_pending WHERE id = $1::uuid`, id.Arg())
}

// pendingMessage reads the subject and payload of an unfinished task. It leaves them
// as they are if the task has finished, or has no message.
func pendingMessage(b *pg.Batch, id pg.ID, into *schema.Message) {
	pg.Each(b.Queue(`SELECT subject, payload FROM {schema}.task_pending WHERE id = $1::uuid AND envelope IS NOT NULL`, id.Arg()),
		func(rows pgx.Rows) error { return rows.Scan(&into.Subject, &into.Payload) })
}
