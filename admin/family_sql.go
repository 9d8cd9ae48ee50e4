package admin

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/task"
)

// What an operator's action on one task means for its parent, its children and its other hops.

// cancelChildrenOf cancels the children of tasks that are being abandoned. A worker would
// too, but only in the parent's turn, which a child with the same ordering key keeps from coming.
func cancelChildrenOf(ctx context.Context, db *pg.DB, tx *pg.Tx, tasks []summary, why string) error {
	g := db.Guest(tx.Pgx())
	children := make([][]task.Target, len(tasks))
	err := g.Send(ctx, func(b *pg.Batch) {
		for i, t := range tasks {
			task.ReadChildren(b, &children[i], task.StartsOfTask, t.Key, t.ID.Arg())
		}
	})
	for i := 0; err == nil && i < len(tasks); i++ {
		err = task.CancelAll(ctx, g, tasks[i].Scope, children[i], why, task.SpareNone)
	}
	return err
}

// findOutlived marks the dead tasks whose parents have been told so.
func findOutlived(b *pg.Batch, tasks []*Task) {
	answers := pg.ColumnOf(tasks, func(t *Task) pg.ID { return journal.ChildID(semel.Identity{Scope: t.Scope, Key: t.Key}) })
	pg.ReturnedIDs(b.Queue(`SELECT id FROM {schema}.journal_answers WHERE id = ANY ($1::uuid[]) AND state = 'dead'`, pg.IDArgs(answers)),
		func(told map[pg.ID]bool) {
			for i, t := range tasks {
				t.outlived = told[answers[i]] && t.State == string(schema.Dead)
			}
		})
}

// giveUpUnclaimed is for messages that are given up before they have claimed a key. A
// child's parent is answered, and its key is cancelled, since another copy of its message may come.
func giveUpUnclaimed(ctx context.Context, db *pg.DB, tx *pg.Tx, messages []summary, why string) error {
	if len(messages) == 0 {
		return nil
	}
	g := db.Guest(tx.Pgx())
	var children []semel.Identity
	err := g.Send(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT scope, child FROM {schema}.journal_answers a WHERE id = ANY ($1::uuid[]) AND state IN ('open', 'dead')
			AND NOT EXISTS (SELECT FROM {schema}.task_keys k
				WHERE `+schema.KeyRange("k.id", "a.child")+` AND k.key = a.child AND k.scope = a.scope AND `+schema.HasArrived+` OFFSET 0)`,
			pg.IDArgs(pg.ColumnOf(messages, func(m summary) pg.ID { return journal.ChildID(semel.Identity{Scope: m.Scope, Key: m.Key}) }))),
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
	var answers []journal.Answer
	for _, child := range children {
		before, _, err := task.CancelKeys(ctx, g, child.Scope, []task.Target{{Key: child.Key}}, why)
		if err != nil {
			return err
		}
		if !before[child.Key].Arrived { // If it has since, it answers for itself.
			answers = append(answers, journal.Answer{ID: journal.ChildID(child), State: journal.AnswerState(schema.Discarded), Error: why})
		}
	}
	if len(answers) == 0 {
		return nil
	}
	return g.Send(ctx, func(b *pg.Batch) { journal.SettleAnswers(b, answers) })
}
