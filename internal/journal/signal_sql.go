package journal

import (
	"context"

	"github.com/jackc/pgx/v5"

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

// Standing is how a key stands, over all its hops and the consumers with workers.
type Standing struct {
	// Arrived is set if a task has come, and Unfinished if one has not ended.
	Arrived, Unfinished bool
	Cancelled           bool
	// GoingOn is set if an unfinished task is not being abandoned or discarded.
	GoingOn bool
	// HandedOn is set if a hop has passed the key to another that has not arrived.
	HandedOn bool
}

// Over reports whether no wait of the key is open or yet to come.
func (s Standing) Over() bool { return s.Cancelled || s.Arrived && !s.GoingOn && !s.HandedOn }

// standings reads how the keys in $2 stand in the scope $1. A request is no task.
var standings, lockedStandings = standingsWith(""), standingsWith("FOR UPDATE OF k")

func standingsWith(lock string) string {
	return `SELECT wanted.key, s.* FROM unnest($2::text[]) AS wanted(key), LATERAL (
	WITH hops AS MATERIALIZED (SELECT k.*, ` + schema.HasArrived + ` AS arrived FROM {schema}.task_keys k
		WHERE ` + schema.KeyRange("k.id", "wanted.key") + ` AND k.key = wanted.key AND k.scope = $1::text
			AND k.consumer || '' = ANY ((SELECT consumers FROM {schema}.task_roster)::text[]) ` + lock + `)
	SELECT EXISTS (SELECT FROM hops WHERE arrived), EXISTS (SELECT FROM hops WHERE outcome IS NULL),
		EXISTS (SELECT FROM hops WHERE cancelled IS NOT NULL)
			OR NOT EXISTS (SELECT FROM hops) AND EXISTS (SELECT FROM {schema}.journal_answers WHERE key = wanted.key AND scope = $1::text AND kind = 'cancel'),
		EXISTS (SELECT unnest(handed_to) FROM hops EXCEPT SELECT hop FROM hops),
		EXISTS (SELECT FROM hops WHERE outcome IS NULL
			AND (SELECT abandoning OR discarding FROM {schema}.task_pending WHERE id = hops.id) IS NOT TRUE)) s`
}

// LockStandings reads how keys stand, and locks their rows.
func LockStandings(b *pg.Batch, scope string, keys []string, into map[string]Standing) {
	readStandings(b, lockedStandings, scope, keys, into)
}

func readStandings(b *pg.Batch, statement, scope string, keys []string, into map[string]Standing) {
	pg.Each(b.Queue(statement, scope, keys), func(rows pgx.Rows) error {
		var key string
		var s Standing
		err := rows.Scan(&key, &s.Arrived, &s.Unfinished, &s.Cancelled, &s.HandedOn, &s.GoingOn)
		into[key] = s
		return err
	})
}

// Signal is a signal as its sender finds it.
type Signal struct {
	Scope, Key, Name string
	State            AnswerState
	Value, Shape     []byte
	// Awaited is set while a wait is open for it, and TimedOut once its final timeout has passed.
	Awaited, TimedOut bool
	Task              Standing
}

// LockSignal writes a signal's row, so that no wait decides on it until the
// transaction ends, and so that one whose snapshot is older than a wait fails.
func LockSignal(ctx context.Context, g pg.Guest, scope, key, name string) (*Signal, error) {
	s := &Signal{Scope: scope, Key: key, Name: name}
	tasks := map[string]Standing{}
	err := g.Send(ctx, func(b *pg.Batch) {
		b.Queue(`INSERT INTO {schema}.journal_answers AS a (id, scope, key, kind, name, state) VALUES ($1::uuid, $2::text, $3::text, 'signal', $4::text, 'open')
			ON CONFLICT (id) DO UPDATE SET state = a.state
			RETURNING state, value, shape, waiters <> '{}', coalesce(closes_at <= clock_timestamp(), false)`,
			signalID(scope, key, name).Arg(), scope, key, name).
			QueryRow(func(row pgx.Row) error { return row.Scan(&s.State, &s.Value, &s.Shape, &s.Awaited, &s.TimedOut) })
		readStandings(b, standings, scope, []string{key}, tasks)
	})
	s.Task = tasks[key]
	return s, err
}

// AnswerSignal records the receipt of a locked signal, and gives it the value if
// the receipt says so.
func AnswerSignal(ctx context.Context, g pg.Guest, s *Signal, value []byte, receipt Receipt) error {
	return g.Send(ctx, func(b *pg.Batch) {
		switch id := signalID(s.Scope, s.Key, s.Name); {
		case receipt == ReceiptStored || receipt == ReceiptDelivered:
			settleAnswer(b, id, AnswerGiven, value, "")
		case s.TimedOut:
			settleAnswer(b, id, AnswerClosed, nil, "")
		}
		WriteReceipt(b, s.Scope, s.Key, "signal", s.Name, receipt, "")
	})
}

// WriteReceipt records what a sender was told, for the key's timeline.
func WriteReceipt(b *pg.Batch, scope, key, kind, name string, receipt Receipt, detail string) {
	b.Queue(`INSERT INTO {schema}.task_receipts (scope, key, kind, name, receipt, detail) VALUES ($1::text, $2::text, $3::text, $4::text, $5::text, $6::text)`,
		scope, key, kind, name, string(receipt), text.Clip(detail, schema.MaxError))
}

// CancelReceipt is the receipt of a cancel that finds the key standing so.
func (s Standing) CancelReceipt() Receipt {
	switch {
	case s.Cancelled:
		return ReceiptDuplicate
	case s.Unfinished:
		return ReceiptDelivered
	case s.Arrived:
		return ReceiptLate
	}
	return ReceiptStored
}
