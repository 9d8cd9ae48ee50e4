package relay

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Sent says where a message is stored.
type Sent struct {
	Row        *message.Outgoing
	Stream     string
	Sequence   uint64
	Unverified bool
	// Own is set if the stored copy is this relay's.
	Own bool
}

// That a message is stored is a fact, so no token is asked for. An earlier relay may
// have reported a copy on its way since the row was claimed; the answer counts those.
var markSent = pg.NewBulk(`
	WITH sent AS (DELETE FROM {schema}.relay_outbox o USING {rows} WHERE `+ofRows+`
			RETURNING o.*, r.stream, r.stream_seq, r.unverified, r.own AND o.unanswered AND NOT r.unverified AS doubted),
		kept AS (INSERT INTO {schema}.relay_outbox_sent (id, seq, created_at, stream, stream_seq, unverified, consumer, scope, key, hop, parent,
				subject, ordering_key, envelope, payload)
			SELECT id, seq, created_at, stream, stream_seq, unverified OR doubted, consumer, scope, key, hop, parent,
				subject, ordering_key, envelope, payload FROM sent)
	SELECT count(*) FROM sent WHERE doubted`,
	pg.UUID("id", func(s Sent) pg.ID { return s.Row.ID }),
	pg.Text("stream", func(s Sent) string { return s.Stream }),
	pg.Bigint("stream_seq", func(s Sent) uint64 { return s.Sequence }),
	pg.Bool("unverified", func(s Sent) bool { return s.Unverified }),
	pg.Bool("own", func(s Sent) bool { return s.Own }))

// Unsent says why a claimed message is given back.
type Unsent struct {
	Row *message.Outgoing
	// Reason is empty if the message itself is not to blame.
	Reason  schema.Reason
	Error   string
	RetryIn time.Duration
	// BlocksSubject means that the reason would stop any message on the subject.
	BlocksSubject bool
	// Untouched means that no copy has ever left a relay, or that the only one
	// was refused. SearchFrom is dropped then, and only then.
	Untouched bool
	// Unanswered means that this try's copy may still be on its way.
	Unanswered bool
	// AwaitsFence means that the stream's fence will have closed after RetryIn.
	AwaitsFence bool
}

// retrySpread grows with the number of stuck messages, so that trying them again
// costs about 200 tries a second however many subjects they are on.
const retrySpread = `(SELECT least(greatest(count(*) - 2000, 0) * interval '10 ms', interval '20 min') FROM {schema}.relay_outbox WHERE blocks_subject)`

var markUnsent = pg.NewBulk(`
	UPDATE {schema}.relay_outbox o SET token = NULL,
		due_at = clock_timestamp() + r.retry_in * interval '1 microsecond' + CASE WHEN r.blocks THEN random() * `+retrySpread+` ELSE '0' END,
		failures = o.failures + (r.reason <> '')::int,
		reason = coalesce(nullif(r.reason, ''), o.reason), error = coalesce(nullif(r.error, ''), o.error),
		stuck_at = CASE WHEN r.reason IN ('', o.reason) THEN o.stuck_at ELSE clock_timestamp() END,
		blocks_subject = CASE WHEN r.reason = '' THEN o.blocks_subject ELSE r.blocks END,
		floor_stream = CASE WHEN NOT r.untouched THEN o.floor_stream END,
		unanswered = o.unanswered OR r.unanswered,
		fenced_until = CASE WHEN r.awaits_fence THEN statement_timestamp() + r.retry_in * interval '1 microsecond' END
	FROM {rows} WHERE `+ofRows+` AND o.token = r.token`,
	pg.UUID("id", func(u Unsent) pg.ID { return u.Row.ID }),
	pg.UUID("token", func(u Unsent) pg.ID { return u.Row.Token }),
	pg.Text("reason", func(u Unsent) string { return string(u.Reason) }),
	pg.Text("error", func(u Unsent) string { return text.Clip(u.Error, schema.MaxError) }),
	pg.Bigint("retry_in", func(u Unsent) int64 { return u.RetryIn.Microseconds() }),
	pg.Bool("untouched", func(u Unsent) bool { return u.Untouched }),
	pg.Bool("blocks", func(u Unsent) bool { return u.BlocksSubject }),
	pg.Bool("unanswered", func(u Unsent) bool { return u.Unanswered }),
	pg.Bool("awaits_fence", func(u Unsent) bool { return u.AwaitsFence }))

// SettleOutgoing moves sent messages to relay_outbox_sent and gives back the rest. It returns
// how many it marked unverified that the caller had not.
func SettleOutgoing(ctx context.Context, db *pg.DB, sent []Sent, unsent []Unsent) (doubted int, err error) {
	db.Messages.Add(len(sent))
	err = db.Do(ctx, func(b *pg.Batch) {
		leaveLogs(b, slices.Concat(pg.ColumnOf(sent, func(s Sent) *message.Outgoing { return s.Row }), pg.ColumnOf(unsent, func(u Unsent) *message.Outgoing { return u.Row })))
		if len(sent) > 0 {
			joinOutbox(b, markSent, sent).QueryRow(func(row pgx.Row) error { return row.Scan(&doubted) })
		}
		if len(unsent) > 0 {
			joinOutbox(b, markUnsent, unsent)
		}
		var ordered []*message.Outgoing
		var mended []string
		for _, s := range sent {
			if s.Row.Failures > 0 {
				mended = append(mended, s.Row.Message.Subject)
			}
			if s.Row.OrderingKey != "" {
				ordered = append(ordered, s.Row)
			}
		}
		WakeNextInOrder(b, ordered)
		wakeSubjects(b, mended)
	})
	return doubted, err
}

// wakeSubjects ends the backoff of messages whose subject has begun to work again.
func wakeSubjects(b *pg.Batch, subjects []string) {
	if len(subjects) == 0 {
		return
	}
	slices.Sort(subjects)
	b.Queue(`UPDATE {schema}.relay_outbox SET blocks_subject = false, due_at = CASE WHEN fenced_until IS NULL THEN now() ELSE due_at END
		WHERE id = ANY (ARRAY(SELECT id FROM {schema}.relay_outbox WHERE blocks_subject AND subject = ANY ($1::text[]) AND token IS NULL
			FOR UPDATE SKIP LOCKED))`, slices.Compact(subjects))
}

// LateCopy is a publish that another relay may have made too, with neither knowing.
type LateCopy struct {
	// Row needs only its ID, and its CreatedAt or its Place.
	Row *message.Outgoing
	// Claimed is when the relay took it, by the relay's clock.
	Claimed time.Time
	// Sequence is where the copy is stored, or 0 if the broker never said.
	Sequence uint64
}

// CountLateCopies marks as unverified those of the messages that another relay has
// sent too, and returns their number. Those still unsent will be marked when they are.
func CountLateCopies(ctx context.Context, db *pg.DB, copies []LateCopy) (marked int, err error) {
	// Sent messages are indexed by the start of the transaction that made them.
	const longestTransaction = 10 * time.Minute
	var ids []pg.ID
	var sequences []int64
	var created []time.Time
	var lookBack time.Duration
	for _, c := range copies {
		ids, sequences = append(ids, c.Row.ID), append(sequences, int64(c.Sequence))
		if c.Row.Logged() {
			lookBack = max(lookBack, time.Since(c.Claimed)+longestTransaction)
		} else {
			created = append(created, c.Row.CreatedAt)
		}
	}
	err = db.Do(ctx, func(b *pg.Batch) {
		leaveLogs(b, pg.ColumnOf(copies, func(c LateCopy) *message.Outgoing { return c.Row }))
		b.Queue(`UPDATE {schema}.relay_outbox SET unanswered = true WHERE id = ANY ($1::uuid[]) AND NOT unanswered`, pg.IDArgs(ids))
		mark := func(found string, arg any) {
			b.Queue(`WITH marked AS (UPDATE {schema}.relay_outbox_sent SET unverified = true WHERE `+found+` AND NOT unverified
					AND CASE WHEN id IN (SELECT unnest($1::uuid[])) THEN stream_seq <> ($2::bigint[])[array_position($1::uuid[], id)] END RETURNING 1)
				SELECT count(*) FROM marked`, pg.IDArgs(ids), sequences, arg).QueryRow(func(row pgx.Row) error {
				var n int
				err := row.Scan(&n)
				marked += n
				return err
			})
		}
		mark(`created_at = ANY ($3::timestamptz[])`, pg.TimeArgs(created))
		mark(`created_at > now() - $3::interval`, lookBack)
	})
	return marked, err
}

var wakeNext = pg.NewBulk(`
	UPDATE {schema}.relay_outbox SET due_at = greatest(not_before, now()) WHERE token IS NULL AND reason IS NULL AND id = ANY (ARRAY(
		SELECT (SELECT id FROM {schema}.relay_outbox WHERE scope = k.scope AND ordering_key = k.ordering_key AND seq > k.seq ORDER BY seq LIMIT 1)
		FROM (SELECT scope, ordering_key, max(seq) AS seq FROM {rows} GROUP BY 1, 2) k))`,
	pg.Bigint("seq", func(o *message.Outgoing) int64 { return o.Seq }),
	pg.Text("scope", func(o *message.Outgoing) string { return o.Identity.Scope }),
	pg.Text("ordering_key", func(o *message.Outgoing) string { return o.OrderingKey }))

// WakeNextInOrder makes due the messages that waited behind the given ones,
// which have left the outbox.
func WakeNextInOrder(b *pg.Batch, gone []*message.Outgoing) {
	if len(gone) > 0 {
		wakeNext.Queue(b, gone)
	}
}

// ofRows joins the outbox o to the rows r of a bulk statement, which must be sent by
// joinOutbox. The outbox often looks empty to the planner while it is full of rows that
// are gone. With a plain join it would read them all, or read r once for each row of o.
const ofRows = `o.id = r.id AND o.id = ANY (ARRAY(SELECT id FROM {rows}))`

func joinOutbox[R any](b *pg.Batch, statement *pg.Bulk[R], rows []R, own ...any) *pgx.QueuedQuery {
	b.Queue(`SELECT set_config('enable_nestloop', 'off', true)`)
	join := statement.Queue(b, rows, own...)
	b.Queue(`SELECT set_config('enable_nestloop', 'on', true)`)
	return join
}
