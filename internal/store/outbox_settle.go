package store

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/text"
)

// Sent says where a message is stored.
type Sent struct {
	Row        *Outgoing
	Stream     string
	Sequence   uint64
	Unverified bool
	// Own is set if the stored copy is this relay's.
	Own bool
}

// That a message is stored is a fact, so no token is asked for. An earlier relay may
// have reported a copy on its way since the row was claimed; the answer counts those.
var markSent = newBulk(1, `id uuid, stream text, stream_seq bigint, unverified boolean, own boolean`, `
	WITH sent AS (DELETE FROM {schema}.outbox o USING {rows} WHERE `+ofRows+`
			RETURNING o.*, r.stream, r.stream_seq, r.unverified, r.own AND o.unanswered AND NOT r.unverified AS doubted),
		kept AS (INSERT INTO {schema}.outbox_sent (id, seq, created_at, stream, stream_seq, unverified, consumer, scope, key, hop, parent,
				subject, ordering_key, envelope, payload)
			SELECT id, seq, created_at, stream, stream_seq, unverified OR doubted, consumer, scope, key, hop, parent,
				subject, ordering_key, envelope, payload FROM sent)
	SELECT count(*) FROM sent WHERE doubted`)

// Unsent says why a claimed message is given back.
type Unsent struct {
	Row *Outgoing
	// Reason is empty if the message itself is not to blame.
	Reason  Reason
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
const retrySpread = `(SELECT least(greatest(count(*) - 2000, 0) * interval '10 ms', interval '20 min') FROM {schema}.outbox WHERE blocks_subject)`

var markUnsent = newBulk(1, `id uuid, token uuid, reason text, error text, retry_in bigint, untouched boolean,
	blocks boolean, unanswered boolean, awaits_fence boolean`, `
	UPDATE {schema}.outbox o SET token = NULL,
		due_at = clock_timestamp() + r.retry_in * interval '1 microsecond' + CASE WHEN r.blocks THEN random() * `+retrySpread+` ELSE '0' END,
		failures = o.failures + (r.reason <> '')::int,
		reason = coalesce(nullif(r.reason, ''), o.reason), error = coalesce(nullif(r.error, ''), o.error),
		blocks_subject = CASE WHEN r.reason = '' THEN o.blocks_subject ELSE r.blocks END,
		floor_stream = CASE WHEN NOT r.untouched THEN o.floor_stream END,
		unanswered = o.unanswered OR r.unanswered,
		fenced_until = CASE WHEN r.awaits_fence THEN statement_timestamp() + r.retry_in * interval '1 microsecond' END
	FROM {rows} WHERE `+ofRows+` AND o.token = r.token`)

// SettleOutgoing moves sent messages to outbox_sent and gives back the rest. It returns
// how many it marked unverified that the caller had not.
func (s *Store) SettleOutgoing(ctx context.Context, sent []Sent, unsent []Unsent) (doubted int, err error) {
	s.Messages.add(len(sent))
	bundles, rows, broken := sortSent(sent, unsent)
	err = s.do(ctx, func(b *Batch) {
		b.markBundlesSent(bundles)
		b.unbundle(broken)
		b.markSent(rows, &doubted)
		if len(unsent) > 0 {
			b.joinOutbox(markUnsent.of(len(unsent)),
				column(unsent, func(u Unsent) pgtype.UUID { return u.Row.ID.arg() }),
				column(unsent, func(u Unsent) pgtype.UUID { return u.Row.Token.arg() }),
				column(unsent, func(u Unsent) string { return string(u.Reason) }),
				column(unsent, func(u Unsent) string { return text.Clip(u.Error, MaxError) }),
				column(unsent, func(u Unsent) int64 { return u.RetryIn.Microseconds() }),
				column(unsent, func(u Unsent) bool { return u.Untouched }),
				column(unsent, func(u Unsent) bool { return u.BlocksSubject }),
				column(unsent, func(u Unsent) bool { return u.Unanswered }),
				column(unsent, func(u Unsent) bool { return u.AwaitsFence }))
		}
		var ordered []*Outgoing
		var mended []string
		for _, s := range sent {
			if s.Row.Failures > 0 {
				mended = append(mended, s.Row.Message.Subject)
			}
			if s.Row.OrderingKey != "" {
				ordered = append(ordered, s.Row)
			}
		}
		b.WakeNextInOrder(ordered)
		b.wakeSubjects(mended)
	})
	if err != nil {
		return 0, err
	}
	more, err := s.markTakenApartSent(ctx, bundles)
	return doubted + more, err
}

func (b *Batch) markSent(sent []Sent, doubted *int) {
	if len(sent) > 0 {
		b.joinOutbox(markSent.of(len(sent)),
			column(sent, func(s Sent) pgtype.UUID { return s.Row.ID.arg() }),
			column(sent, func(s Sent) string { return s.Stream }),
			column(sent, func(s Sent) int64 { return int64(s.Sequence) }),
			column(sent, func(s Sent) bool { return s.Unverified }),
			column(sent, func(s Sent) bool { return s.Own })).QueryRow(func(row pgx.Row) error { return row.Scan(doubted) })
	}
}

// wakeSubjects ends the backoff of messages whose subject has begun to work again.
func (b *Batch) wakeSubjects(subjects []string) {
	if len(subjects) == 0 {
		return
	}
	slices.Sort(subjects)
	b.queue(`UPDATE {schema}.outbox SET blocks_subject = false, due_at = CASE WHEN fenced_until IS NULL THEN now() ELSE due_at END
		WHERE id = ANY (ARRAY(SELECT id FROM {schema}.outbox WHERE blocks_subject AND subject = ANY ($1::text[]) AND token IS NULL
			FOR UPDATE SKIP LOCKED))`, slices.Compact(subjects))
}

// LateCopy is a publish that another relay may have made too, with neither knowing.
type LateCopy struct {
	ID ID
	// CreatedAt is zero for a message that was enqueued already claimed.
	CreatedAt time.Time
	// Claimed is when the relay took it, by the relay's clock.
	Claimed time.Time
	// Sequence is where the copy is stored, or 0 if the broker never said.
	Sequence uint64
}

// CountLateCopies marks as unverified those of the messages that another relay has
// sent too, and returns their number. Those still unsent will be marked when they are.
func (s *Store) CountLateCopies(ctx context.Context, copies []LateCopy) (marked int, err error) {
	// Sent messages are indexed by the start of the transaction that made them.
	const longestTransaction = 10 * time.Minute
	var ids []ID
	var sequences []int64
	var created []time.Time
	var lookBack time.Duration
	for _, c := range copies {
		ids, sequences = append(ids, c.ID), append(sequences, int64(c.Sequence))
		if c.CreatedAt.IsZero() {
			lookBack = max(lookBack, time.Since(c.Claimed)+longestTransaction)
		} else {
			created = append(created, c.CreatedAt)
		}
	}
	err = s.do(ctx, func(b *Batch) {
		b.queue(unbundleHaving, idArgs(ids))
		b.queue(`UPDATE {schema}.outbox SET unanswered = true WHERE id = ANY ($1::uuid[]) AND NOT unanswered`, idArgs(ids))
		mark := func(found string, arg any) {
			b.queue(`WITH marked AS (UPDATE {schema}.outbox_sent SET unverified = true WHERE `+found+` AND NOT unverified
					AND CASE WHEN id IN (SELECT unnest($1::uuid[])) THEN stream_seq <> ($2::bigint[])[array_position($1::uuid[], id)] END RETURNING 1)
				SELECT count(*) FROM marked`, idArgs(ids), sequences, arg).QueryRow(func(row pgx.Row) error {
				var n int
				err := row.Scan(&n)
				marked += n
				return err
			})
		}
		mark(`created_at = ANY ($3::timestamptz[])`, timeArgs(created))
		mark(`created_at > now() - $3::interval`, lookBack)
	})
	return marked, err
}

var wakeNext = newBulk(1, `scope text, ordering_key text`, `
	UPDATE {schema}.outbox SET due_at = greatest(not_before, now()) WHERE token IS NULL AND reason IS NULL AND id = ANY (ARRAY(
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
