package journal

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// A signal belongs to the wait that took it, so one name may have to be given several
// times. Each time is a round: a row of journal_answers, which is settled once. A wait
// is for the first round that its task may have. Waits and senders write the row of
// round 0 before they read the others, which puts them in one order.

// A mailbox is the same, with a round for each message. Its round 0 is closed to all, so
// that a row which was purged and made again cannot get ahead of older messages.

// Channel is the kind of a row of journal_answers that is sent from outside.
type Channel string

// The channels.
const (
	ChannelSignal  Channel = "signal"
	ChannelMailbox Channel = "mailbox"
)

func queueLockRounds(b *pg.Batch, channel Channel, scope, key, name string) {
	id, state := signalID(scope, key, name), AnswerOpen
	if channel == ChannelMailbox {
		id, state = pg.HashID("semel/mailbox/v1", scope, key, name), AnswerClosed
	}
	b.Queue(`INSERT INTO {schema}.journal_answers AS a (id, scope, key, kind, name, state)
		VALUES ($1::uuid, $2::text, $3::text, $4::text, $5::text, $6::text) ON CONFLICT (id) DO UPDATE SET state = a.state`,
		id.Arg(), scope, key, string(channel), name, string(state))
}

// marksOfTask describes the message of the task of a wait w. Two tasks have one message
// if they share a mark. The bytes serve consumers whose handlers take fingerprints in
// different ways, and the fingerprint those that took different copies of the message.
const marksOfTask = `(SELECT array_remove(ARRAY[
		sha256(convert_to(k.hop || ' ' || p.subject || ' ', 'UTF8') || coalesce(p.payload, '')),
		sha256(convert_to(k.hop, 'UTF8') || k.fingerprint)], NULL)
	FROM {schema}.task_keys k JOIN {schema}.task_pending p USING (id) WHERE k.id = w.task)`

// mayHave is true of a round a that the task of the wait w may have. A later task under a
// reused key has the id of the earlier one, and perhaps its message, but none of its waits.
// A task may come back to a signal, as Signal does after First, but not to a message.
const mayHave = `CASE WHEN NOT a.taken AND a.state IN ('open', 'given') THEN true
	WHEN w.task <> ALL (a.takers) THEN a.marks && ` + marksOfTask + `
	ELSE a.kind = 'signal' AND EXISTS (SELECT FROM {schema}.journal_waits own WHERE own.key = w.key AND own.task = w.task AND a.id = ANY (own.answers)) END`

// joinRound makes the wait $1 a waiter of its round of the name $2, which it adds if there
// is none. A task counts as having had a closed round once it has seen it.
const joinRound = `WITH w AS (SELECT * FROM {schema}.journal_waits WHERE id = $1::uuid AND ended_at IS NULL),
	rounds AS (SELECT a.* FROM w, {schema}.journal_answers a WHERE a.key = w.key AND a.scope = w.scope AND a.kind = $4::text AND a.name = $2::text)
	INSERT INTO {schema}.journal_answers AS joined (id, scope, key, kind, name, state, round, waiters, shape)
	SELECT coalesce((SELECT a.id FROM rounds a WHERE ` + mayHave + ` ORDER BY a.round LIMIT 1), gen_random_uuid()),
		scope, key, $4::text, $2::text, 'open', (SELECT max(round) + 1 FROM rounds), ARRAY[id], $3::bytea FROM w
	ON CONFLICT (id) DO UPDATE SET waiters = array_remove(joined.waiters, $1::uuid) || $1::uuid, shape = excluded.shape,
		takers = CASE WHEN joined.state = 'closed' THEN (SELECT array_remove(joined.takers, task) || task FROM w) ELSE joined.takers END
	RETURNING id, state, value, taken, settled_at`

// queueJoinRound reads the round that an open wait is for.
func queueJoinRound(b *pg.Batch, h Holder, w *Wait, signal Expected, into *[]*Answer) {
	queueLockRounds(b, w.channel(), h.Identity.Scope, h.Identity.Key, signal.Name)
	pg.Each(b.Queue(joinRound, w.ID.Arg(), signal.Name, signal.Shape, string(w.channel())), func(rows pgx.Rows) error {
		a := &Answer{signal: signal.Name}
		*into = append(*into, a)
		return rows.Scan(&a.ID, &a.State, &a.Value, &a.Taken, pg.NullTime(&a.settled))
	})
}

// claimRound gives a round that a wait has taken or closed to that wait's task and message.
func claimRound(b *pg.Batch, w *Wait, round pg.ID) {
	b.Queue(`UPDATE {schema}.journal_answers a SET taken = a.state = 'given', takers = array_remove(a.takers, w.task) || w.task,
			marks = CASE WHEN a.marks = '{}' THEN `+marksOfTask+` ELSE a.marks END
		FROM {schema}.journal_waits w WHERE a.id = $1::uuid AND w.id = $2::uuid`, round.Arg(), w.ID.Arg())
}

// readTaken reads the payload with which a signal has ended a wait. It is nil if that has been deleted.
func readTaken(ctx context.Context, db *pg.DB, w *Wait, name string) (payload []byte, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT a.value FROM {schema}.journal_waits w, LATERAL (SELECT * FROM {schema}.journal_answers WHERE id = ANY (w.answers) OFFSET 0) a
			WHERE w.id = $1::uuid AND a.kind <> 'child' AND a.name = $2::text`, w.ID.Arg(), name),
			func(rows pgx.Rows) error { return rows.Scan(&payload) })
	})
	return payload, err
}

// readChildRound returns the round of a task's children: that of those which it has
// started, or else one above all that earlier tasks under its key have left.
func readChildRound(ctx context.Context, db *pg.DB, h Holder) (round int, err error) {
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT coalesce(
			(SELECT round FROM {schema}.journal_answers WHERE id =
				(SELECT answers[1] FROM {schema}.journal_waits WHERE key = $1::text AND task = $3::uuid AND kind = 'start' LIMIT 1)),
			(SELECT max(round) + 1 FROM {schema}.journal_answers a WHERE key = $1::text AND scope = $2::text AND kind = 'child'
				AND NOT EXISTS (SELECT FROM {schema}.journal_waits WHERE id = a.waiters[1] OFFSET 0)), 0)`,
			h.Identity.Key, h.Identity.Scope, h.Lease.ID.Arg()).QueryRow(func(row pgx.Row) error { return row.Scan(&round) })
	})
	return round, err
}
