package journal

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// Receipt says what became of a signal or a cancel.
type Receipt string

// The receipts.
const (
	ReceiptStored    Receipt = "stored"
	ReceiptDelivered Receipt = "delivered"
	ReceiptDuplicate Receipt = "duplicate"
	ReceiptConflict  Receipt = "conflict"
	ReceiptLate      Receipt = "late"
)

// Signal is a signal, or a message for a mailbox, as its sender finds it.
type Signal struct {
	Channel          Channel
	Scope, Key, Name string
	// ID is the sender's, and a signal's may be empty.
	ID string
	// Round is the one that the sender's payload is for.
	Round
	// WaitOpen is set if a wait is open for a round that has not been given.
	WaitOpen bool
	// Unread counts the messages of a mailbox that no wait has taken, and UnreadBytes their payloads.
	Unread, UnreadBytes int
	Task                Standing
}

// Round is one giving of a signal.
type Round struct {
	State        AnswerState
	Value, Shape []byte
	// Awaited is set while a wait is open for it, and TimedOut once its final timeout has passed.
	Awaited, TimedOut bool

	id     pg.ID // It is zero if the round has no row yet.
	sentID string
	taken  bool
	size   int
}

// readRounds reads the rounds of the scope $1, the key $2, the name $3 and the channel $4. Of a
// mailbox it leaves out what has been read, unless that has the id $5. The wait of a task that has
// ended, or is being given up, counts for nothing.
const readRounds = `SELECT a.id, a.state, CASE WHEN a.kind = 'signal' OR a.sent_id = $5::text THEN a.value END,
		coalesce(octet_length(a.value), 0), a.shape, a.sent_id, a.taken, live.awaited, live.timed_out
	FROM {schema}.journal_answers a, LATERAL (
		SELECT count(*) > 0 AS awaited, coalesce(bool_or(w.kind = 'signal' AND w.deadline <= clock_timestamp()), false) AS timed_out
		FROM {schema}.journal_waits w WHERE w.id = ANY (a.waiters)
			AND (SELECT NOT (abandoning OR discarding) FROM {schema}.task_pending WHERE id = w.task)) live
	WHERE a.scope = $1::text AND a.key = $2::text AND a.kind = $4::text AND a.name = $3::text
		AND (a.kind = 'signal' OR a.sent_id = $5::text OR NOT a.taken AND a.state IN ('open', 'given')) ORDER BY a.round`

// LockSignal writes a signal's first row, so that no wait decides on it until the
// transaction ends, and so that one whose snapshot is older than a wait fails. It fills
// in the rest of s. For a message it first locks the key, so that a task which ends meanwhile
// either makes the message late or finds it unread.
func LockSignal(ctx context.Context, g pg.Guest, s *Signal) error {
	var rounds []Round
	var keys map[string]*KeyRows
	err := g.Send(ctx, func(b *pg.Batch) {
		if s.Channel == ChannelMailbox {
			LockKeys(b, s.Scope, []string{s.Key})
		}
		queueLockRounds(b, s.Channel, s.Scope, s.Key, s.Name)
		pg.Each(b.Queue(readRounds, s.Scope, s.Key, s.Name, string(s.Channel), s.ID), func(rows pgx.Rows) error {
			var r Round
			err := rows.Scan(&r.id, &r.State, &r.Value, &r.size, &r.Shape, &r.sentID, &r.taken, &r.Awaited, &r.TimedOut)
			rounds = append(rounds, r)
			return err
		})
		keys = ReadKeys(b, s.Scope, []string{s.Key}, false)
	})
	if err != nil {
		return err
	}
	roster := new(Roster)
	if keys[s.Key].Standing(roster).Over() { // Only then does it matter who else takes its messages.
		if err := g.Send(ctx, func(b *pg.Batch) { roster = ReadRoster(b) }); err != nil {
			return err
		}
	}
	s.Task = keys[s.Key].Standing(roster)
	if s.Channel == ChannelMailbox {
		s.place(rounds)
		return nil
	}
	s.Round = s.choose(rounds)
	s.WaitOpen = slices.ContainsFunc(rounds, func(r Round) bool { return r.State == AnswerOpen && r.Awaited && !r.TimedOut })
	return nil
}

// choose finds the round that a sender means. With no id that is the first, so that a
// retry never answers a later question.
func (s *Signal) choose(rounds []Round) Round {
	if s.ID == "" {
		return rounds[0]
	}
	if i := slices.IndexFunc(rounds, func(r Round) bool { return r.sentID == s.ID }); i >= 0 {
		return rounds[i]
	}
	if i := slices.IndexFunc(rounds, func(r Round) bool { return !r.taken && r.State != AnswerClosed }); i >= 0 {
		return rounds[i]
	}
	if last := rounds[len(rounds)-1]; last.State == AnswerClosed {
		return last // Nobody has asked again, so this is the answer that came too late.
	}
	return Round{State: AnswerOpen}
}

// place finds the round of a message: the one that has its id, or else the end of the mailbox.
func (s *Signal) place(rounds []Round) {
	s.Round = Round{State: AnswerOpen}
	for _, r := range rounds {
		switch {
		case r.sentID == s.ID:
			s.Round = r
			return
		case r.State == AnswerOpen:
			s.Round = r
		default:
			s.Unread, s.UnreadBytes = s.Unread+1, s.UnreadBytes+r.size
		}
	}
}

// AnswerSignal records the receipt of a locked signal, and gives it the value if
// the receipt says so.
func AnswerSignal(ctx context.Context, g pg.Guest, s *Signal, value []byte, receipt Receipt) error {
	return g.Send(ctx, func(b *pg.Batch) {
		if receipt == ReceiptStored || receipt == ReceiptDelivered {
			b.Queue(giveRound, s.id.Arg(), s.Scope, s.Key, s.Name, s.ID, value, string(s.Channel))
		}
		WriteReceipt(ctx, b, s.Scope, s.Key, string(s.Channel), s.Name, receipt, "")
	})
}

// giveRound settles the open round $1, or adds a round if that is NULL.
const giveRound = `WITH settled AS (INSERT INTO {schema}.journal_answers (id, scope, key, kind, name, state, round, sent_id, value, settled_at)
	SELECT coalesce($1::uuid, gen_random_uuid()), $2::text, $3::text, $7::text, $4::text, 'given', max(round) + 1, $5::text, $6::bytea, clock_timestamp()
		FROM {schema}.journal_answers WHERE scope = $2::text AND key = $3::text AND kind = $7::text AND name = $4::text
	ON CONFLICT (id) DO UPDATE SET state = 'given', sent_id = excluded.sent_id, value = excluded.value, settled_at = excluded.settled_at
	RETURNING waiters) ` + WakeWaiters

type senderKey struct{}

// WithSender names the person on whose behalf a signal or a cancel is sent.
func WithSender(ctx context.Context, actor string) context.Context {
	return context.WithValue(ctx, senderKey{}, actor)
}

// WriteReceipt records what a sender was told, for the key's timeline. The sender is a
// person, or else the task of ctx, or else all that is known of a program: its role.
func WriteReceipt(ctx context.Context, b *pg.Batch, scope, key, kind, name string, receipt Receipt, detail string) {
	sender, _ := ctx.Value(senderKey{}).(string)
	if task := semel.FromContext(ctx).Key; sender == "" && task != "" {
		sender = "the task " + task
	}
	b.Queue(`INSERT INTO {schema}.task_receipts (scope, key, kind, name, receipt, detail, sender)
		VALUES ($1::text, $2::text, $3::text, $4::text, $5::text, $6::text, coalesce(nullif($7::text, ''), 'a program with the role ' || session_user))`,
		scope, key, kind, name, string(receipt), text.Clip(detail, schema.MaxError), text.Safe(sender))
}
