package journal

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// AnswerState is how an answer stands. Only an open one changes.
type AnswerState string

// The states of an answer. That of a child which was given up is its Ending.
const (
	AnswerOpen   AnswerState = "open"
	AnswerGiven  AnswerState = "given"
	AnswerClosed AnswerState = "closed" // a signal, by its final timeout
	AnswerDead   AnswerState = "dead"   // a child
)

// Answer is a row of answers.
type Answer struct {
	ID    pg.ID
	State AnswerState
	Value []byte
	Error string
	// Taken is set once a wait has ended with it.
	Taken bool

	// signal is the name of a signal, and empty for a child.
	signal  string
	settled time.Time
}

// signalID is the id of a signal's first round.
func signalID(scope, key, name string) pg.ID { return pg.HashID("semel/signal/v1", scope, key, name) }

// ChildID is the id of the answer that a child's ending settles.
func ChildID(child semel.Identity) pg.ID {
	return pg.HashID("semel/awaited/v1", child.Scope, child.Key)
}

func readAnswers(b *pg.Batch, ids []pg.ID, allValues bool, into *[]*Answer) {
	pg.Each(b.Queue(`SELECT id, state, CASE WHEN $2::boolean THEN value END, error, settled_at FROM {schema}.journal_answers
		WHERE id = ANY ($1::uuid[])`, pg.IDArgs(ids), allValues),
		func(rows pgx.Rows) error {
			a := new(Answer)
			*into = append(*into, a)
			return rows.Scan(&a.ID, &a.State, &a.Value, &a.Error, pg.NullTime(&a.settled))
		})
}

// loadAnswers reads the answers that exist, with their values if asked.
func loadAnswers(ctx context.Context, db *pg.DB, ids []pg.ID, values bool) (answers []*Answer, err error) {
	err = db.Do(ctx, func(b *pg.Batch) { readAnswers(b, ids, values, &answers) })
	return answers, err
}

// WakeWaiters goes on from a WITH whose settled has the waiters of some answers.
const WakeWaiters = `INSERT INTO {schema}.journal_wakeups (task, consumer)
	SELECT DISTINCT task, consumer FROM {schema}.journal_waits WHERE id = ANY (ARRAY(SELECT unnest(waiters) FROM settled))`

// leftToAnother is true if an ending lacks the result that the answer a needs, and another consumer
// of the child has yet to end it. The first may only have been watching, as an audit does.
func leftToAnother(ending string) string {
	return `(a.needs_result AND ` + ending + `.state = 'given' AND coalesce(octet_length(` + ending + `.value), 0) = 0
		AND EXISTS (SELECT FROM {schema}.task_routes t WHERE t.dropped_at IS NULL AND a.subject ~ t.pattern AND NOT EXISTS (
			SELECT FROM {schema}.task_keys k WHERE ` + IsHopOf("a.scope", "a.child") + `
				AND k.consumer || '' = t.consumer AND k.hop = '' AND k.finished_at IS NOT NULL OFFSET 0) OFFSET 0))`
}

var settleAnswers = pg.NewBulk(`
	WITH settled AS (UPDATE {schema}.journal_answers a SET state = r.state, value = r.value, error = r.error, settled_at = clock_timestamp()
		FROM {rows} WHERE a.id = r.id AND a.id = ANY (ARRAY(SELECT id FROM {rows})) AND a.state = 'open'
			AND NOT `+leftToAnother("r")+` RETURNING waiters) `+WakeWaiters,
	pg.UUID("id", func(a Answer) pg.ID { return a.ID }),
	pg.Text("state", func(a Answer) string { return string(a.State) }),
	pg.Bytes("value", func(a Answer) []byte { return a.Value }),
	pg.Text("error", func(a Answer) string { return text.Clip(a.Error, schema.MaxError) }))

// SettleAnswers settles those of the answers that are open, and wakes their waiters.
func SettleAnswers(b *pg.Batch, answers []Answer) {
	settleAnswers.Queue(b, answers)
}

func settleAnswer(b *pg.Batch, id pg.ID, state AnswerState, value []byte, why string) {
	SettleAnswers(b, []Answer{{ID: id, State: state, Value: value, Error: why}})
}

// ChildEnding is the answer to a parent whose child has ended in this way.
func ChildEnding(child semel.Identity, ending schema.Ending, result []byte, why string) Answer {
	if ending == schema.Done {
		return Answer{ID: ChildID(child), State: AnswerGiven, Value: result}
	}
	return Answer{ID: ChildID(child), State: AnswerState(ending), Error: why}
}

// Repeat is a child whose message has found its key taken.
type Repeat struct {
	Child semel.Identity
	Task  pg.ID
}

var answerRepeats = pg.NewBulk(`WITH known AS (SELECT r.id, e.* FROM {rows}, LATERAL (
			SELECT CASE outcome WHEN 'done' THEN 'given' ELSE outcome END AS state, result AS value, '' AS error
				FROM {schema}.task_keys WHERE id = r.task AND finished_at IS NOT NULL
			UNION ALL SELECT 'dead', NULL, error FROM {schema}.task_pending WHERE id = r.task AND state = 'dead') e),
		settled AS (UPDATE {schema}.journal_answers a SET state = known.state, value = known.value, error = known.error, settled_at = clock_timestamp()
			FROM known WHERE a.id = known.id AND a.id = ANY (ARRAY(SELECT id FROM known)) AND a.state = 'open'
				AND NOT `+leftToAnother("known")+` RETURNING waiters) `+WakeWaiters,
	pg.UUID("id", func(r Repeat) pg.ID { return ChildID(r.Child) }),
	pg.UUID("task", func(r Repeat) pg.ID { return r.Task }))

// AnswerRepeats gives parents the endings that their children's keys already have. A key
// whose task is still going on is left to answer when that ends.
func AnswerRepeats(b *pg.Batch, repeats []Repeat) { answerRepeats.Queue(b, repeats) }
