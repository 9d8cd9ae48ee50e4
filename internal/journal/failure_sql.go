package journal

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// failureState says what a later run makes of a failure.
type failureState string

const (
	// failureOpen is replayed if the run went on after it.
	failureOpen failureState = "open"
	// failureReleased is tried again, since the run did not go on.
	failureReleased failureState = "released"
	// failureReturned is tried again, though its followers stand. They may be reached in any order.
	failureReturned failureState = "returned"
	// failureForgiven is no failure, but an operator's word that its followers need not be reached.
	failureForgiven failureState = "forgiven"
)

// place says which try of which step has failed, in terms that are the same in every run.
type place struct {
	step pg.ID
	// within stands for the tries of the steps that it is inside.
	within pg.ID
	// try is how often the step has failed there before.
	try int
}

// failureRecord is a row of journal_failures.
type failureRecord struct {
	ID           pg.ID
	Name         string
	At           place
	State        failureState
	Text, Traits []byte
	// Followers is the steps that began after it, and then the next failure.
	Followers []pg.ID
	// Followed is set, in a record that was read, if one of those steps stands.
	Followed bool
}

// ofThisTask is true of a time that is not that of an earlier task under the key, whose records are
// yet to be purged. The minute allows for a clock that is set back. The runs of a request have a
// row in task_pending each, so all their records count.
func ofThisTask(at, task string) string {
	return at + ` + interval '1 minute' >= coalesce((SELECT created_at FROM {schema}.task_pending WHERE id = ` + task + `::uuid AND envelope IS NOT NULL), '-infinity')`
}

const isFollowed = `(EXISTS (SELECT FROM {schema}.journal_effects WHERE id = ANY (followers) AND state || '' NOT IN ('failed', 'rejected'))
	OR EXISTS (SELECT FROM {schema}.journal_memos WHERE id = ANY (followers))
	OR EXISTS (SELECT FROM {schema}.journal_waits WHERE id = ANY (followers)))`

const failureColumns = `id, name, step, within, try, state, followers, error, traits, ` + isFollowed

func (f *failureRecord) fields() []any {
	return []any{&f.ID, &f.Name, &f.At.step, &f.At.within, &f.At.try, &f.State, &f.Followers, &f.Text, &f.Traits, &f.Followed}
}

// failuresOfOthers reads the failures of the other tasks that have an effect's key, or have used it under another.
// Those may be incomplete if the task that made its last call is running.
func failuresOfOthers(ctx context.Context, db *pg.DB, h Holder, e *Effect) (records []failureRecord, callerRuns bool, err error) {
	id := h.Identity
	owner := schema.TaskID(e.Consumer, semel.Identity{Scope: e.Scope, Key: e.Key, Hop: e.Hop})
	err = db.Do(ctx, func(b *pg.Batch) {
		b.Queue(`SELECT EXISTS (SELECT FROM {schema}.task_pending WHERE id <> $1::uuid AND state || '' = 'running' AND due_at + interval '0' > now()
			AND id = coalesce((SELECT task FROM {schema}.journal_effect_callers WHERE effect = $2::uuid AND attempt = $3::int LIMIT 1), $4::uuid))`,
			h.Lease.ID.Arg(), e.ID.Arg(), e.Attempt, owner.Arg()).QueryRow(func(row pgx.Row) error { return row.Scan(&callerRuns) })
		pg.Each(b.Queue(`SELECT `+failureColumns+` FROM {schema}.journal_failures
			WHERE key = ANY ($5::text || ARRAY(SELECT (SELECT key FROM {schema}.task_keys WHERE id = c.task)
				FROM {schema}.journal_effect_callers c WHERE effect = $6::uuid)) AND NOT (`+ofTask+`)`, id.Key, id.Scope, h.Consumer, id.Hop, e.Key, e.ID.Arg()),
			func(rows pgx.Rows) error {
				records = append(records, failureRecord{})
				return rows.Scan(records[len(records)-1].fields()...)
			})
	})
	return records, callerRuns, err
}

var putFailures = pg.NewBulk(`
	INSERT INTO {schema}.journal_failures (id, consumer, scope, key, hop, name, step, within, try, state, followers, error, traits)
	SELECT id, $1::text, $2::text, $3::text, $4::text, name, step, within, try, state, followers::uuid[], error, traits FROM {rows}
	ON CONFLICT (id) DO UPDATE SET state = excluded.state, followers = excluded.followers, traits = excluded.traits`,
	pg.UUID("id", func(f failureRecord) pg.ID { return f.ID }),
	pg.Text("name", func(f failureRecord) string { return f.Name }),
	pg.UUID("step", func(f failureRecord) pg.ID { return f.At.step }),
	pg.UUID("within", func(f failureRecord) pg.ID { return f.At.within }),
	pg.Int("try", func(f failureRecord) int { return f.At.try }),
	pg.Text("state", func(f failureRecord) failureState { return f.State }),
	pg.Text("followers", func(f failureRecord) string { return idsAsText(f.Followers) }),
	pg.Bytes("error", func(f failureRecord) []byte { return pg.NotNull(f.Text) }),
	pg.Bytes("traits", func(f failureRecord) []byte { return pg.NotNull(f.Traits) }))

// storeFailures writes under the lease, or a run that has lost it could free a failure that the next has fixed.
func storeFailures(ctx context.Context, db *pg.DB, h Holder, records []failureRecord) error {
	db.Records.Add(len(records))
	return db.Do(ctx, func(b *pg.Batch) {
		schema.FenceLeases(b, h.LeaseLength, h.Lease)
		putFailures.Queue(b, records, h.Consumer, h.Identity.Scope, h.Identity.Key, h.Identity.Hop)
	})
}

// idsAsText is for a column of a bulk statement, since an array of arrays must be a rectangle.
func idsAsText(ids []pg.ID) string {
	return "{" + strings.Join(pg.ColumnOf(ids, pg.ID.String), ",") + "}"
}
