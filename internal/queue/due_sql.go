package queue

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema/pause"
)

// mayRun is true of a due row that this copy may take. It has the parameters of mayRunArgs.
var mayRun = `NOT behind AND envelope IS NOT NULL AND (token IS NULL OR id <> ALL ($2::uuid[]))
	AND (state = 'queued' OR subject ~ $3::text OR due_at < now() - $4::interval) AND NOT ` + pause.Covers("$1::text")

// mayRunArgs is $1 to $4, and then more. own is the rows that the copy has leased. It knows
// that their tasks have not crashed, even if an outage has let the leases lapse.
func (q *store) mayRunArgs(own []pg.ID, more ...any) []any {
	return append([]any{q.consumer, pg.IDArgs(own), q.subjects, q.orphaned}, more...)
}

// dueCursors is where a copy's searches start.
type dueCursors struct{ Tasks, Wakeups, Vacancies pg.Cursor }

// dueNews is what a search has found.
type dueNews struct {
	Turns []dueTurn
	// Next is how soon another task is due, or 0 if none is within duePoll.
	Next                     time.Duration
	HasWakeups, HasVacancies bool
	// VacanciesFrom is a time before which no vacancy is known.
	VacanciesFrom time.Time
	// Ordered is set while a copy with ordering keys is alive, and WasOrdered if one ever was.
	Ordered, WasOrdered bool
}

const (
	ownWakeups   = `FROM {schema}.journal_wakeups WHERE consumer = $1::text`
	ownVacancies = `FROM {schema}.queued_vacancies WHERE consumer = $1::text`
)

var (
	findDue = dueTurns(`{schema}.task_pending WHERE consumer = $1::text AND ` + pg.DueSince("$5") + ` AND ` + mayRun)

	// The cursor of the tasks passes those that are due, since their turns remember them.
	findNext = `SELECT ` + pg.CursorLimit + `, ` + pg.EntriesRead("pending_by_due") + `,
		` + pg.CursorColumns("wakeups_by_due", ownWakeups, "$2") + `, ` + pg.CursorColumns("vacancies_by_due", ownVacancies, "$3") + `,
		(SELECT coalesce(min(due_at) - now(), '0') FROM {schema}.task_pending
			WHERE consumer = $1::text AND due_at > now() AND due_at <= now() + $4::interval),
		(SELECT min(due_at) ` + ownWakeups + ` AND ` + pg.DueSince("$2") + `) IS NOT NULL,
		(SELECT min(due_at) ` + ownVacancies + ` AND ` + pg.DueSince("$3") + `) IS NOT NULL,
		ordered_until > now() IS TRUE, ordered_until IS NOT NULL
		FROM (SELECT (SELECT ordered_until FROM {schema}.queued_consumers WHERE consumer = $1::text)) c(ordered_until)`
)

// What the lookout asks between searches. anyNews must be true whenever a search would find something.
var (
	newestWakeup = pg.NewestDue(ownWakeups)
	anyNews      = pg.AnyDue(`FROM {schema}.task_pending WHERE consumer = $1::text`) + ` OR ` + pg.AnyDue(ownWakeups) + ` OR ` + pg.AnyDue(ownVacancies) + `
		OR ` + pause.Any + `
		OR EXISTS (SELECT FROM {schema}.queued_consumers WHERE consumer = $1::text AND ordered_until IS NOT NULL)`
)

// Search looks for what has fallen due since the last search, lapsed leases included.
func (q *store) Search(ctx context.Context, cursors *dueCursors, own []pg.ID) (news dueNews, err error) {
	tasks, wakeups, vacancies := cursors.Tasks.Move(), cursors.Wakeups.Move(), cursors.Vacancies.Move()
	err = q.db.Do(ctx, func(b *pg.Batch) {
		q.pauses.Refresh(b)
		b.Queue(`SELECT ` + pg.EntriesRead("pending_by_due")).QueryRow(func(row pgx.Row) error { return row.Scan(tasks.Targets()[0]) })
		readTurns(b.Queue(findDue, q.mayRunArgs(own, tasks.Arg())...), &news.Turns)
		b.Queue(findNext, q.consumer, wakeups.Arg(), vacancies.Arg(), duePoll).QueryRow(func(row pgx.Row) error {
			return row.Scan(slices.Concat(tasks.Targets()[1:], wakeups.Targets(), vacancies.Targets(),
				[]any{&news.Next, &news.HasWakeups, &news.HasVacancies, &news.Ordered, &news.WasOrdered})...)
		})
	})
	if err != nil {
		return dueNews{}, err
	}
	for _, move := range []*pg.CursorMove{tasks, wakeups, vacancies} {
		move.End(q.lease)
	}
	news.VacanciesFrom = vacancies.From()
	return news, nil
}

// Runnable counts the queued tasks that have fallen due since a time, and could start now if
// there were lanes for all.
func (q *store) Runnable(ctx context.Context, since time.Time) (n int, err error) {
	err = q.db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT route, count(*) FROM {schema}.task_pending WHERE consumer = $1::text AND `+pg.DueSince("$5")+`
			AND state = 'queued' AND `+mayRun+` GROUP BY route, CASE WHEN route = ANY ($6::text[]) THEN scope END`,
			q.mayRunArgs(nil, pg.TimeArg(since), q.caps.routes())...),
			func(rows pgx.Rows) error {
				var route string
				var tasks int
				err := rows.Scan(&route, &tasks)
				if most := q.caps[route]; most > 0 {
					tasks = min(tasks, most)
				}
				n += tasks
				return err
			})
	})
	return n, err
}
