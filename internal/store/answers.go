package store

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/text"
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
	ID    ID
	State AnswerState
	Value []byte
	Error string
	// Taken is set once a wait has ended with it.
	Taken bool
}

// SignalID is the id of a signal's answer.
func SignalID(scope, key, name string) ID { return hashID("semel/signal/v1", scope, key, name) }

// ChildID is the id of the answer that a child's ending settles.
func ChildID(child semel.Identity) ID { return hashID("semel/awaited/v1", child.Scope, child.Key) }

func (b *Batch) answers(ids []ID, allValues bool, into *[]*Answer) {
	each(b.queue(`SELECT id, state, CASE WHEN kind = 'signal' OR $2::boolean THEN value END, error, taken FROM {schema}.answers
		WHERE id = ANY ($1::uuid[]) ORDER BY settled_at, id`, idArgs(ids), allValues),
		func(rows pgx.Rows) error {
			a := new(Answer)
			*into = append(*into, a)
			return rows.Scan(&a.ID, &a.State, &a.Value, &a.Error, &a.Taken)
		})
}

// Answers reads the answers that exist, with their values if asked.
func (s *Store) Answers(ctx context.Context, ids []ID, values bool) (answers []*Answer, err error) {
	err = s.do(ctx, func(b *Batch) { b.answers(ids, values, &answers) })
	return answers, err
}

// wakeWaiters goes on from a WITH whose settled has the waiters of some answers.
const wakeWaiters = `INSERT INTO {schema}.wakeups (task, consumer)
	SELECT DISTINCT task, consumer FROM {schema}.waits WHERE id = ANY (ARRAY(SELECT unnest(waiters) FROM settled))`

var settleAnswers = newBulk(1, `id uuid, state text, value bytea, error text`, `
	WITH settled AS (UPDATE {schema}.answers a SET state = r.state, value = r.value, error = r.error, settled_at = clock_timestamp()
		FROM {rows} WHERE a.id = r.id AND a.state = 'open' RETURNING waiters) `+wakeWaiters)

// Settle settles those of the answers that are open, and wakes their waiters.
func (b *Batch) Settle(answers []Answer) {
	b.queue(settleAnswers.of(len(answers)),
		column(answers, func(a Answer) pgtype.UUID { return a.ID.arg() }),
		column(answers, func(a Answer) string { return string(a.State) }),
		column(answers, func(a Answer) []byte { return a.Value }),
		column(answers, func(a Answer) string { return text.Clip(a.Error, MaxError) }))
}

func (b *Batch) settle(id ID, state AnswerState, value []byte, why string) {
	b.Settle([]Answer{{ID: id, State: state, Value: value, Error: why}})
}

// ChildEnding is the answer to a parent whose child has ended in this way.
func ChildEnding(child semel.Identity, ending Ending, result []byte, why string) Answer {
	if ending == Done {
		return Answer{ID: ChildID(child), State: AnswerGiven, Value: result}
	}
	return Answer{ID: ChildID(child), State: AnswerState(ending), Error: why}
}

// HandedOn records the hops to which a task that is being finished passes its key.
func (b *Batch) HandedOn(task ID, hops []string) {
	b.queue(`UPDATE {schema}.keys SET handed_to = $2::text[] WHERE id = $1::uuid`, task.arg(), hops)
}
