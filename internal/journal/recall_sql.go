package journal

import (
	"context"
	"slices"

	"github.com/semel/semel/internal/pg"
)

// taskJournal is what Postgres holds of a task's steps. Runs share its values, and change none.
type taskJournal struct {
	memos    mirror[memoRow]
	calls    mirror[callRow]
	failures mirror[failureRecord]
	waits    mirror[waitRow]
	children mirror[childRow]
}

// actFields is what the guard needs of a step that may be an act.
type actFields struct {
	// IsOwed is false for a step that is no act, and for one of another task.
	IsOwed bool
	Inside []pg.ID
}

type memoRow struct {
	actFields
	asked
	Name    string
	Request []byte
}

var isOwedTransaction = `inside IS NOT NULL AND ` + ofThisTask("created_at", "$5")

var memosOfTask = source[memoRow]{
	from: `{schema}.journal_memos s WHERE ` + ofTask, value: `value`, derived: isOwedTransaction,
	columns: isOwedTransaction + `, inside, name, question, overlapped, request`,
	fields: func(m *memoRow) []any {
		return []any{&m.IsOwed, &m.Inside, &m.Name, &m.question, &m.overlapped, &m.Request}
	},
}

type callRow struct {
	Effect
	// IsMade is set for a call of the task's own that did or may have done something.
	IsMade, IsOwed bool
}

const calledLastBy = `EXISTS (SELECT FROM {schema}.journal_effect_callers c WHERE c.effect = s.id AND c.attempt = s.attempt AND c.task `

const isMadeByTask = `(` + ofTask + ` OR ` + calledLastBy + `= $5::uuid OFFSET 0)) AND undoes IS NULL AND state IN ('calling', 'unknown', 'done')`

// A task does not owe a call that another task has made under its key.
var isOwedCall = isMadeByTask + ` AND ` + ofThisTask("updated_at", "$5") + ` AND NOT ` + calledLastBy + `<> $5::uuid OFFSET 0)`

// callsOfTask has all the records of the task's key, and its foreign calls.
var callsOfTask = source[callRow]{
	from: `{schema}.journal_effects s WHERE id = ANY (ARRAY(SELECT id FROM {schema}.journal_effects WHERE key = $1::text AND scope = $2::text) || ` +
		ForeignCalls("$5") + `)`,
	value: `output`, derived: isMadeByTask + `, ` + isOwedCall,
	columns: isMadeByTask + `, ` + isOwedCall + `, ` + effectColumns,
	fields:  func(c *callRow) []any { return append([]any{&c.IsMade, &c.IsOwed}, c.fields()...) },
}

var failuresOfTask = source[failureRecord]{
	from: `{schema}.journal_failures s WHERE ` + ofTask + ` AND ` + ofThisTask("created_at", "$5"), value: `NULL::bytea`, derived: isFollowed,
	columns: failureColumns, fields: (*failureRecord).fields,
}

type waitRow struct {
	actFields
	Kind WaitKind
	// Winner is what has ended it, if anything has.
	Name, Winner string
	// Child is the answer of the child that it has started.
	Child pg.ID
}

var isOwedMessage = `s.kind IN ('start', 'emit') AND s.inside IS NOT NULL AND ` + ofThisTask("s.created_at", "$5")

// waitsOfTask has for a value the payload of the signal or the message that has ended a wait.
var waitsOfTask = source[waitRow]{
	from: `{schema}.journal_waits s LEFT JOIN LATERAL (SELECT xmin, kind, name, value FROM {schema}.journal_answers
			WHERE s.winner LIKE 'signal %' AND id = ANY (s.answers) OFFSET 0) taken ON taken.kind <> 'child' AND s.winner = 'signal ' || taken.name
		WHERE s.key = $1::text AND s.task = $5::uuid`,
	value: `taken.value`, version: `greatest(s.xmin::text::bigint, taken.xmin::text::bigint)`, derived: `taken.xmin, ` + isOwedMessage,
	columns: isOwedMessage + `, s.inside, s.kind, s.name, coalesce(s.winner, ''), CASE s.kind WHEN 'start' THEN s.answers[1] END`,
	fields:  func(w *waitRow) []any { return []any{&w.IsOwed, &w.Inside, &w.Kind, &w.Name, &w.Winner, &w.Child} },
}

type childRow struct {
	State AnswerState
	Error string
	Round int
}

var childrenOfKey = source[childRow]{
	from: `{schema}.journal_answers s WHERE key = $1::text AND scope = $2::text AND kind = 'child'`, value: `value`,
	columns: `state, error, round`,
	fields:  func(c *childRow) []any { return []any{&c.State, &c.Error, &c.Round} },
}

// update brings the journal up to date, in one round trip unless it has changed in other ways
// than by new writes. The journal is of no use after an error.
func (j *taskJournal) update(ctx context.Context, db *pg.DB, h Holder, withWaits bool, also func(*pg.Batch)) error {
	parts := []updater{j.memos.of(memosOfTask, h), j.calls.of(callsOfTask, h), j.failures.of(failuresOfTask, h)}
	if withWaits {
		parts = append(parts, j.waits.of(waitsOfTask, h), j.children.of(childrenOfKey, h))
	}
	for len(parts) > 0 { // One that is read anew is right, so this ends after two turns.
		err := db.Do(ctx, func(b *pg.Batch) {
			for _, part := range parts {
				part.queue(b)
			}
			also(b)
		})
		if err != nil {
			return err
		}
		parts = slices.DeleteFunc(parts, func(part updater) bool { return part.keepIfRight() })
	}
	return nil
}

func (j *taskJournal) size() int {
	return j.memos.size(nil) + j.waits.size(nil) +
		j.calls.size(func(c callRow) int { return len(c.Input) + len(c.Error) }) +
		j.failures.size(func(f failureRecord) int { return len(f.Text) + len(f.Traits) }) +
		j.children.size(func(c childRow) int { return len(c.Error) })
}

// TaskKey is a task and its key.
type TaskKey struct {
	ID  pg.ID
	Key string
}

var findRecorded = pg.NewBulk(`SELECT id FROM {rows} WHERE
	EXISTS (SELECT FROM {schema}.journal_memos WHERE key = r.key OFFSET 0) OR EXISTS (SELECT FROM {schema}.journal_effects WHERE key = r.key OFFSET 0)
	OR EXISTS (SELECT FROM {schema}.journal_effect_callers WHERE task = r.id OFFSET 0)
	OR EXISTS (SELECT FROM {schema}.journal_failures WHERE key = r.key OFFSET 0)`,
	pg.UUID("id", func(p TaskKey) pg.ID { return p.ID }),
	pg.Text("key", func(p TaskKey) string { return p.Key }))

// FindRecorded tells found for which of the tasks a read of the journal may bring anything. Even a
// fresh key can have records: another hop's, or those of a request that failed.
func FindRecorded(b *pg.Batch, tasks []TaskKey, found func(map[pg.ID]bool)) {
	pg.ReturnedIDs(findRecorded.Queue(b, tasks), found)
}
