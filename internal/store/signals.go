package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/text"
)

// Guest is Semel's statements in a transaction that is somebody else's. They
// leave its settings as they were.
type Guest struct {
	store *Store
	tx    pgx.Tx
}

// In calls work with tx, or if that is nil with a transaction of its own, which
// it commits unless work fails.
func (s *Store) In(ctx context.Context, tx pgx.Tx, work func(Guest) error) error {
	if tx != nil {
		return work(Guest{s, tx})
	}
	own, err := s.Begin(ctx, s.own(time.Minute))
	if err != nil {
		return err
	}
	defer own.End(ctx)
	if err := work(Guest{s, own.tx}); err != nil {
		s.closeReadOnly(err)
		return err
	}
	return own.Commit(ctx, s.NewBatch())
}

func (g Guest) send(ctx context.Context, fill func(*Batch)) error {
	b := g.store.ByIndex()
	fill(b)
	b.unpin()
	return b.SendOn(ctx, g.tx)
}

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

// hasArrived is false of a row in keys that only a cancel has stored.
const hasArrived = `(outcome IS NULL OR finished_at IS NOT NULL)`

// standings reads how the keys in $2 stand in the scope $1. A request is no task.
var standings, lockedStandings = standingsWith(""), standingsWith("FOR UPDATE OF k")

func standingsWith(lock string) string {
	return `SELECT wanted.key, s.* FROM unnest($2::text[]) AS wanted(key), LATERAL (
	WITH hops AS MATERIALIZED (SELECT k.*, ` + hasArrived + ` AS arrived FROM {schema}.keys k
		WHERE ` + keyRange("k.id", "wanted.key") + ` AND k.key = wanted.key AND k.scope = $1::text
			AND k.consumer || '' = ANY ((SELECT consumers FROM {schema}.roster)::text[]) ` + lock + `)
	SELECT EXISTS (SELECT FROM hops WHERE arrived), EXISTS (SELECT FROM hops WHERE outcome IS NULL),
		EXISTS (SELECT FROM hops WHERE cancelled IS NOT NULL)
			OR NOT EXISTS (SELECT FROM hops) AND EXISTS (SELECT FROM {schema}.answers WHERE key = wanted.key AND scope = $1::text AND kind = 'cancel'),
		EXISTS (SELECT unnest(handed_to) FROM hops EXCEPT SELECT hop FROM hops),
		EXISTS (SELECT FROM hops WHERE outcome IS NULL
			AND (SELECT abandoning OR discarding FROM {schema}.pending WHERE id = hops.id) IS NOT TRUE)) s`
}

func (b *Batch) standings(statement, scope string, keys []string, into map[string]Standing) {
	each(b.queue(statement, scope, keys), func(rows pgx.Rows) error {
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
func (g Guest) LockSignal(ctx context.Context, scope, key, name string) (*Signal, error) {
	s := &Signal{Scope: scope, Key: key, Name: name}
	tasks := map[string]Standing{}
	err := g.send(ctx, func(b *Batch) {
		b.queue(`INSERT INTO {schema}.answers AS a (id, scope, key, kind, name, state) VALUES ($1::uuid, $2::text, $3::text, 'signal', $4::text, 'open')
			ON CONFLICT (id) DO UPDATE SET state = a.state
			RETURNING state, value, shape, waiters <> '{}', coalesce(closes_at <= clock_timestamp(), false)`,
			SignalID(scope, key, name).arg(), scope, key, name).
			QueryRow(func(row pgx.Row) error { return row.Scan(&s.State, &s.Value, &s.Shape, &s.Awaited, &s.TimedOut) })
		b.standings(standings, scope, []string{key}, tasks)
	})
	s.Task = tasks[key]
	return s, err
}

// AnswerSignal records the receipt of a locked signal, and gives it the value if
// the receipt says so.
func (g Guest) AnswerSignal(ctx context.Context, s *Signal, value []byte, receipt Receipt) error {
	return g.send(ctx, func(b *Batch) {
		switch id := SignalID(s.Scope, s.Key, s.Name); {
		case receipt == ReceiptStored || receipt == ReceiptDelivered:
			b.settle(id, AnswerGiven, value, "")
		case s.TimedOut:
			b.settle(id, AnswerClosed, nil, "")
		}
		b.receipt(s.Scope, s.Key, "signal", s.Name, receipt, "")
	})
}

func (b *Batch) receipt(scope, key, kind, name string, receipt Receipt, detail string) {
	b.queue(`INSERT INTO {schema}.receipts (scope, key, kind, name, receipt, detail) VALUES ($1::text, $2::text, $3::text, $4::text, $5::text, $6::text)`,
		scope, key, kind, name, string(receipt), text.Clip(detail, MaxError))
}
