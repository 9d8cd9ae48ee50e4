package journal

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// WaitKind is what a named step of a task does.
type WaitKind string

// The kinds of step. Start and Emit end as they begin, with a message in the outbox.
const (
	WaitSleep    WaitKind = "sleep"
	WaitSignal   WaitKind = "signal"
	WaitNext     WaitKind = "next"
	WaitFirst    WaitKind = "first"
	WaitChildren WaitKind = "children"
	WaitStart    WaitKind = "start"
	WaitEmit     WaitKind = "emit"
)

// Wait is a row of waits.
type Wait struct {
	ID   pg.ID
	Kind WaitKind
	Name string
	// Answers are those of its children. The rounds of its signals are found at each look.
	Answers []pg.ID
	// Timeout, if Timed, sets the deadline when the wait is first opened.
	Timeout time.Duration
	Timed   bool
	// Inside is the memos and effects from within which it is taken.
	Inside []pg.ID
	// NeedsResult is set if an ending with no result is of no use to the parent of the child which it starts.
	NeedsResult bool
	// round is that of the child which it starts.
	round int
}

func (w *Wait) channel() Channel {
	if w.Kind == WaitNext {
		return ChannelMailbox
	}
	return ChannelSignal
}

func (w *Wait) sends() bool { return w.Kind == WaitStart || w.Kind == WaitEmit }

// Holder is a running task, on whose behalf waits are written.
type Holder struct {
	Lease       schema.Lease
	LeaseLength time.Duration
	Consumer    string
	Identity    semel.Identity
}

// WaitID is the id of a task's step.
func (h Holder) WaitID(kind WaitKind, name string) pg.ID {
	return pg.HashID("semel/wait/v1", h.Consumer, h.Identity.Scope, h.Identity.Key, h.Identity.Hop, string(kind), name)
}

const insertWait = `INSERT INTO {schema}.journal_waits (id, task, consumer, scope, key, hop, kind, name, answers, deadline, winner, ended_at, inside)
	VALUES ($1::uuid, $2::uuid, $3::text, $4::text, $5::text, $6::text, $7::text, $8::text, $9::uuid[],
		CASE WHEN $10::boolean THEN clock_timestamp() + $11::bigint * interval '1 microsecond' END,
		nullif($12::text, ''), CASE WHEN $12::text <> '' THEN clock_timestamp() END, $13::text::uuid[])`

func waitArgs(h Holder, w *Wait, winner string) []any {
	return []any{w.ID.Arg(), h.Lease.ID.Arg(), h.Consumer, h.Identity.Scope, h.Identity.Key, h.Identity.Hop,
		string(w.Kind), w.Name, pg.IDArgs(w.Answers), w.Timed, w.Timeout.Microseconds(), winner, idsAsText(w.Inside)}
}

// insertOpenWait stores a wait and its deadline, unless an earlier run has.
func insertOpenWait(ctx context.Context, db *pg.DB, h Holder, w *Wait) error {
	return db.Do(ctx, func(b *pg.Batch) {
		schema.FenceLeases(b, h.LeaseLength, h.Lease)
		b.Queue(insertWait+` ON CONFLICT (id) DO NOTHING`, waitArgs(h, w, "")...)
	})
}

// sentWinner is the winner of a step that has sent its message.
const sentWinner = "sent"

// sendOnce commits a message with the step that sends it, unless that step has
// been taken. A child also gets the answer that its ending will settle.
func sendOnce(ctx context.Context, db *pg.DB, h Holder, w *Wait, row *message.Outgoing) error {
	return db.Do(ctx, func(b *pg.Batch) {
		schema.FenceLeases(b, h.LeaseLength, h.Lease)
		b.Queue(insertWait, waitArgs(h, w, sentWinner)...)
		if w.Kind == WaitStart {
			b.Queue(`INSERT INTO {schema}.journal_answers (id, scope, key, kind, name, state, child, waiters, round, subject, needs_result)
				VALUES ($1::uuid, $2::text, $3::text, 'child', $4::text, 'open', $5::text, ARRAY[$6::uuid], $7::int, $8::text, $9::boolean)`,
				ChildID(row.Identity).Arg(), h.Identity.Scope, h.Identity.Key, w.Name, row.Identity.Key, w.ID.Arg(), w.round, text.Safe(row.Message.Subject), w.NeedsResult)
		}
		message.Enqueue(b, []*message.Outgoing{row})
	})
}

// sentBefore reports whether sendOnce has failed because its step had been taken.
func sentBefore(err error) bool {
	const uniqueViolation = "23505"
	return pg.Code(err) == uniqueViolation
}

// Expected is a signal that a wait is for.
type Expected struct {
	Name  string
	Shape []byte
}

// Sighting is how a wait stands.
type Sighting struct {
	// Winner is set if the wait has ended.
	Winner string
	// Timed is set if it has a deadline, and Expired once that has passed.
	Timed, Expired bool
	// Answers is in the order in which they were settled. Only signals have their values.
	Answers []*Answer
}

// Ruling is what a worker makes of a Sighting.
type Ruling struct {
	// Winner, if set, ends the wait.
	Winner string
	// Taken is the answer that ends it, if one does.
	Taken *Answer
	// Refused is the signals whose payloads do not decode, and why. A signal is opened again,
	// and a message is passed over.
	Refused map[*Answer]error
}

// answerLockWait is how long a worker waits for a signal that its sender has not committed.
const answerLockWait = 50 * time.Millisecond

// look shows rule how a wait stands, and stores its ruling. Meanwhile no signal of
// the wait can be given, so a sender's receipt is true of the ruling. The error is
// a LockTimeout if a sender's transaction is open.
func look(ctx context.Context, db *pg.DB, h Holder, w *Wait, signals []Expected, rule func(Sighting) Ruling) (Ruling, error) {
	var seen Sighting
	b := db.OwnBatch(h.LeaseLength)
	schema.FenceLeases(b, h.LeaseLength, h.Lease)
	b.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, pg.Millis(answerLockWait))
	for _, signal := range signals {
		queueJoinRound(b, h, w, signal, &seen.Answers)
	}
	b.Queue(`SELECT coalesce(winner, ''), deadline IS NOT NULL, coalesce(deadline <= clock_timestamp(), false) FROM {schema}.journal_waits WHERE id = $1::uuid`,
		w.ID.Arg()).QueryRow(func(row pgx.Row) error { return row.Scan(&seen.Winner, &seen.Timed, &seen.Expired) })
	readAnswers(b, w.Answers, false, &seen.Answers)
	tx, err := db.Begin(ctx, b)
	if err != nil {
		return Ruling{}, err
	}
	defer tx.End(ctx)
	if seen.Winner != "" {
		return Ruling{Winner: seen.Winner}, nil
	}

	slices.SortStableFunc(seen.Answers, func(a, b *Answer) int { return a.settled.Compare(b.settled) })
	ruling := rule(seen)
	answers := pg.IDArgs(pg.ColumnOf(seen.Answers, func(a *Answer) pg.ID { return a.ID }))
	b = db.NewBatch()
	// The wait is for the rounds that it has just joined, and for what this code asks if other code opened it.
	b.Queue(`UPDATE {schema}.journal_waits SET answers = coalesce($2::uuid[], '{}') WHERE id = $1::uuid AND answers <> coalesce($2::uuid[], '{}')`, w.ID.Arg(), answers)
	for a, why := range ruling.Refused {
		b.Queue(`WITH refused AS (UPDATE {schema}.journal_answers SET state = CASE kind WHEN 'signal' THEN 'open' ELSE 'refused' END,
				value = NULL, sent_id = '', settled_at = NULL
				WHERE id = $1::uuid RETURNING scope, key, kind, name)
			INSERT INTO {schema}.task_receipts (scope, key, kind, name, receipt, detail) SELECT scope, key, kind, name, 'refused', $2::text FROM refused`,
			a.ID.Arg(), text.Clip(why.Error(), schema.MaxError))
	}
	if ruling.Winner != "" {
		endWait(b, w, seen, ruling)
	}
	return ruling, tx.Commit(ctx, b)
}

func endWait(b *pg.Batch, w *Wait, seen Sighting, r Ruling) {
	b.Queue(`WITH ended AS (UPDATE {schema}.journal_waits SET winner = $2::text, ended_at = clock_timestamp() WHERE id = $1::uuid RETURNING answers)
		UPDATE {schema}.journal_answers SET waiters = array_remove(waiters, $1::uuid)
		WHERE id = ANY ((SELECT answers FROM ended)::uuid[]) AND kind <> 'child'`, w.ID.Arg(), r.Winner)
	switch {
	case r.Taken != nil && r.Taken.signal != "":
		claimRound(b, w, r.Taken.ID)
	case w.Kind == WaitSignal:
		settleAnswer(b, seen.Answers[0].ID, AnswerClosed, nil, "")
		claimRound(b, w, seen.Answers[0].ID)
	}
}

// DueWithWaits is the due time of a row in task_pending that is parked on the given waits: due, or the
// first of their deadlines if that is earlier. It is not in the past, where a cursor would miss it.
func DueWithWaits(due, waits string) string {
	return `least(` + due + `, (SELECT min(greatest(deadline, now())) FROM {schema}.journal_waits WHERE id = ANY (` + waits + `) AND deadline IS NOT NULL))`
}

// ParkOn lists the waits of a task that has just been parked, and has a worker look at
// them once this commits.
func ParkOn(b *pg.Batch, task pg.ID, waits []pg.ID) {
	b.Queue(`WITH parked AS (UPDATE {schema}.task_pending SET waits = $2::uuid[], due_at = `+DueWithWaits("due_at", "$2::uuid[]")+`
			WHERE id = $1::uuid RETURNING id, consumer)
		INSERT INTO {schema}.journal_wakeups (task, consumer) SELECT id, consumer FROM parked`, task.Arg(), pg.IDArgs(waits))
}
