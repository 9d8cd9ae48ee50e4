package store

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
)

// What an operator's action on one task means for its parent, its children and its other hops.

// CancelChildrenOf cancels the children of tasks that are being abandoned. A worker would
// too, but only in the parent's turn, which a child with the same ordering key keeps from coming.
func (s *Store) CancelChildrenOf(ctx context.Context, tx *Tx, tasks []Record, why string) error {
	g := Guest{s, tx.tx}
	children := make([][]string, len(tasks))
	err := g.send(ctx, func(b *Batch) {
		for i, t := range tasks {
			b.openChildren(&children[i], startsOfTask, t.Key, t.ID.arg())
		}
	})
	for i := 0; err == nil && i < len(tasks); i++ {
		err = g.cancelAll(ctx, tasks[i].Scope, children[i], why, spareNone)
	}
	return err
}

// GiveUpUnclaimed is for messages that are given up before they have claimed a key. A
// child's parent is answered, and its key is cancelled, since another copy of its message may come.
func (s *Store) GiveUpUnclaimed(ctx context.Context, tx *Tx, messages []Record, why string) error {
	if len(messages) == 0 {
		return nil
	}
	g := Guest{s, tx.tx}
	var children []semel.Identity
	err := g.send(ctx, func(b *Batch) {
		each(b.queue(`SELECT scope, child FROM {schema}.answers a WHERE id = ANY ($1::uuid[]) AND state IN ('open', 'dead')
			AND NOT EXISTS (SELECT FROM {schema}.keys k
				WHERE `+keyRange("k.id", "a.child")+` AND k.key = a.child AND k.scope = a.scope AND `+hasArrived+` OFFSET 0)`,
			idArgs(columnOf(messages, func(m Record) ID { return ChildID(semel.Identity{Scope: m.Scope, Key: m.Key}) }))),
			func(rows pgx.Rows) error {
				var child semel.Identity
				err := rows.Scan(&child.Scope, &child.Key)
				children = append(children, child)
				return err
			})
	})
	if err != nil {
		return err
	}
	var answers []Answer
	for _, child := range children {
		before, _, err := g.cancel(ctx, child.Scope, []string{child.Key}, why)
		if err != nil {
			return err
		}
		if !before[child.Key].Arrived { // If it has since, it answers for itself.
			answers = append(answers, Answer{ID: ChildID(child), State: AnswerState(Discarded), Error: why})
		}
	}
	if len(answers) == 0 {
		return nil
	}
	return g.send(ctx, func(b *Batch) { b.Settle(answers) })
}
