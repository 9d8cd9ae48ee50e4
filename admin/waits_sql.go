package admin

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// lacking has a row for each thing that the open waits of the tasks in $1 lack, up to $2 for
// each task. Children come last, so that a thousand of them hide no signal, and of those the
// first are the ones that need a person. A wait that a worker is about to end is left out.
var lacking = `SELECT p.id, lacking.* FROM {schema}.task_pending p, LATERAL (
			SELECT w.id, w.kind, w.name, w.created_at, w.deadline, count(a.child) OVER (PARTITION BY w.id),
				coalesce(a.name, ''), coalesce(a.child, ''),
				coalesce(c.consumer, ''), coalesce(c.state, 'queued'), coalesce(c.reason, '')
			FROM {schema}.journal_waits w
			LEFT JOIN LATERAL (SELECT name, child FROM {schema}.journal_answers WHERE id = ANY (w.answers) AND state = 'open' OFFSET 0) a ON true
			LEFT JOIN LATERAL (SELECT consumer, ` + schema.TaskState + ` AS state, reason, ` + schema.NeedsPerson + ` AS stuck FROM {schema}.task_pending
				WHERE key = a.child AND scope = w.scope ORDER BY aside, stuck DESC LIMIT 1) c ON true
			WHERE w.id = ANY (p.waits) AND (` + journal.WaitCanEnd + `) IS NOT TRUE
			ORDER BY a.child IS NOT NULL, c.stuck IS NOT TRUE, w.created_at, a.name LIMIT $2::int) lacking
		WHERE p.id = ANY ($1::uuid[])`

// addWaits fills in the Waits of tasks, with up to limit signals and children
// for each. It reports whether a task may have more.
func addWaits(ctx context.Context, db *pg.DB, tasks []Task, limit int) (more bool, err error) {
	byID := map[pg.ID]*Task{}
	for i, task := range tasks {
		if task.State == string(schema.Waiting) {
			tasks[i].Error = "" // It only repeats the waits, and nothing has failed.
		}
		if task.State != string(schema.Running) && !task.Abandoning {
			byID[task.id] = &tasks[i]
		}
	}
	if len(byID) == 0 {
		return false, nil
	}
	rowsOf, places := map[pg.ID]int{}, map[pg.ID]int{}
	err = db.Read(ctx, func(rows pgx.Rows) error {
		var taskID, waitID pg.ID
		var w Wait
		var lacks AwaitedChild // With no key it is a signal, and with no name either, only time.
		err := rows.Scan(&taskID, &waitID, &w.Kind, &w.Name, &w.Since, pg.NullTime(&w.Until), &w.OpenChildren,
			&lacks.Name, &lacks.Key, &lacks.Consumer, &lacks.State, &lacks.Reason)
		if err != nil {
			return err
		}
		task := byID[taskID]
		rowsOf[taskID]++
		more = more || rowsOf[taskID] == limit
		if _, placed := places[waitID]; !placed {
			places[waitID] = len(task.Waits)
			task.Waits = append(task.Waits, w)
		}
		wait := &task.Waits[places[waitID]]
		switch {
		case lacks.Key != "":
			wait.Children = append(wait.Children, lacks)
		case w.Kind == string(journal.WaitNext):
			wait.Mailbox = lacks.Name
		case lacks.Name != "":
			wait.Signals = append(wait.Signals, lacks.Name)
		}
		return nil
	}, lacking, pg.IDArgs(slices.Collect(maps.Keys(byID))), limit)
	return more, err
}

// idForOpenRound returns the id with which the console answers a wait for a signal that another
// task has had, or "" if there is none. It is the same in every form that is opened for that wait,
// so a second answer is not kept for a later one. An empty name matches any.
func idForOpenRound(ctx context.Context, db *pg.DB, scope, key, name string) (id string, err error) {
	err = db.Read(ctx, func(rows pgx.Rows) error { return rows.Scan(&id) },
		`SELECT 'console-' || id FROM {schema}.journal_answers WHERE scope = $1::text AND key = $2::text AND kind = 'signal'
			AND $3::text IN ('', name) AND state = 'open' AND round > 0 ORDER BY round + 0 DESC LIMIT 1`, scope, key, name)
	return id, err
}
