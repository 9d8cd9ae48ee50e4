package admin

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/redact"
	"github.com/semel/semel/internal/pg"
)

// recordColumns starts the columns of every view. The error comes next.
const recordColumns = `id, concat_ws('@', id, nullif(version, '')), consumer, scope, key, hop, shown_state, shown_reason, created_at`

// selection picks rows of a view. The caller sets only what the view has.
type selection struct {
	IDs                  []pg.ID
	Scope                *string
	Consumer, Key, Root  string
	State, Reason, Error string
	Subjects             string // a regular expression
	Name, Stream         string
	Since, Before        time.Time

	// StuckBefore keeps to the unsent messages that are known to have been stuck by then.
	StuckBefore time.Time
	// SkipQueued leaves out the tasks that have yet to run, and SkipUnblocked those of them that no other is in the way of.
	SkipQueued, SkipUnblocked bool
	// SkipWaiting leaves out the tasks that are in a wait.
	SkipWaiting bool
	// Open keeps to the effects that are calling or need a decision, and
	// Undecided to the latter.
	Open, Undecided bool
	// CreatedAt, or else SentBy, leads to sent messages through their only
	// index. SentBy is the keys of the tasks that sent them.
	CreatedAt []time.Time
	SentBy    []string

	// Rows come in the order of (CreatedAt, ID), from after this place.
	AfterTime time.Time
	AfterID   pg.ID
	Limit     int // 0 is none
	// Bodies asks for payloads, headers, inputs and outputs.
	Bodies bool
	// NoErrors leaves the error texts unread, since a million of them would not fit in memory.
	NoErrors bool
}

// conditions is a WHERE clause and its parameters.
type conditions struct {
	terms []string
	args  []any
}

// add appends term if wanted, with the number of arg in place of each ?.
func (c *conditions) add(wanted bool, term string, arg any) {
	if wanted {
		c.terms = append(c.terms, strings.ReplaceAll(term, "?", c.parameter(arg)))
	}
}

// parameter appends arg, and returns how a term refers to it.
func (c *conditions) parameter(arg any) string {
	c.args = append(c.args, arg)
	return "$" + strconv.Itoa(len(c.args))
}

func (c *conditions) String() string {
	return strings.Join(append([]string{"true"}, c.terms...), " AND ")
}

// identity adds what every table can be filtered by.
func (c *conditions) identity(sel selection, id, hasKey string) {
	c.add(sel.IDs != nil, id+` = ANY (?::uuid[])`, pg.IDArgs(sel.IDs))
	c.add(sel.Scope != nil, `scope = ?::text`, sel.Scope)
	// The concatenation keeps the planner off the indexes of consumers.
	c.add(sel.Consumer != "", `consumer || '' = ?::text`, sel.Consumer)
	c.add(sel.Key != "", hasKey, sel.Key)
}

// view is a table as operators see it.
type view[R record] struct {
	// from adds version, shown_state, shown_reason, since_at and changed_at.
	from    string
	hasKey  string
	columns string
	bodies  [2]string
	scan    func(pgx.Rows) (R, error)
	// locks take, in order, what an action on the ids in $1 needs. With none,
	// the rows are locked as they are read.
	locks []string
	// hasEnvelope is set if the rows hold a stored message.
	hasEnvelope bool
}

func (v *view[R]) query(sel selection) (string, []any) {
	var c conditions
	c.identity(sel, "id", v.hasKey)
	c.add(sel.State != "", `shown_state = ?::text`, sel.State)
	c.add(sel.Reason != "", `shown_reason = ?::text`, sel.Reason)
	c.add(sel.Error != "", `strpos(lower(error), lower(?::text)) > 0`, sel.Error)
	c.add(sel.Subjects != "", `subject ~ ?::text`, sel.Subjects)
	c.add(sel.Name != "", `name = ?::text`, sel.Name)
	c.add(sel.Stream != "", `stream = ?::text`, sel.Stream)
	c.add(!sel.Since.IsZero(), `since_at >= ?::timestamptz`, sel.Since)
	c.add(!sel.Before.IsZero(), `changed_at <= ?::timestamptz`, sel.Before)
	c.add(!sel.StuckBefore.IsZero(), stuckSince+` <= ?::timestamptz`, sel.StuckBefore)
	c.add(sel.CreatedAt != nil, `created_at = ANY (?::timestamptz[])`, pg.TimeArgs(sel.CreatedAt))
	c.add(sel.SentBy != nil, `created_at = ANY (ARRAY(`+sendingTimes+`))`, sel.SentBy)
	if sel.Root != "" {
		c.underRoot(sel.Root, v.hasEnvelope)
	}
	if sel.SkipWaiting {
		c.terms = append(c.terms, `shown_state <> 'waiting'`)
	}
	if sel.SkipQueued {
		c.terms = append(c.terms, `state <> 'queued'`)
	}
	if sel.SkipUnblocked {
		c.terms = append(c.terms, `(state <> 'queued' OR behind)`)
	}
	if sel.Open {
		c.terms = append(c.terms, `id = ANY (ARRAY(`+openEffects+`))`)
	}
	if sel.Undecided {
		c.terms = append(c.terms, `shown_reason <> ''`)
	}
	if !sel.AfterID.IsZero() {
		c.add(true, `created_at >= ?::timestamptz`, sel.AfterTime)
		c.add(true, fmt.Sprintf(`(created_at > $%d::timestamptz OR id > ?::uuid)`, len(c.args)), sel.AfterID.Arg())
	}
	// Given an ORDER BY that an index has, the planner may walk all of that
	// index in search of a few rows. Only the sent messages need one.
	order := `created_at + interval '0'`
	if sel.State == "sent" {
		order = "created_at"
	}
	errorText := `coalesce(error, '')`
	if sel.NoErrors {
		errorText = `''`
	}
	bodies := `NULL::bytea, NULL::bytea`
	if sel.Bodies {
		bodies = v.bodies[0] + ", " + v.bodies[1]
	}
	return fmt.Sprintf(`SELECT %s, %s, %s, %s FROM (%s) v WHERE %s ORDER BY %s, id LIMIT nullif($%d::int, 0)`,
		recordColumns, errorText, v.columns, bodies, v.from, &c, order, len(c.args)+1), append(c.args, sel.Limit)
}

// read redacts the row's error, which an earlier release may have stored whole.
func (v *view[R]) read(rows pgx.Rows) (R, error) {
	row, err := v.scan(rows)
	if err == nil {
		*row.errorText() = redact.Text(*row.errorText())
	}
	return row, err
}

// each calls visit with every selected row.
func (v *view[R]) each(ctx context.Context, db *pg.DB, sel selection, visit func(R)) error {
	sql, args := v.query(sel)
	return db.Read(ctx, func(rows pgx.Rows) error {
		row, err := v.read(rows)
		if err == nil {
			visit(row)
		}
		return err
	}, sql, args...)
}

// lock begins a transaction that locks the rows with sel's IDs, and returns
// them as they are under the locks.
func (v *view[R]) lock(ctx context.Context, db *pg.DB, sel selection) (tx *pg.Tx, locked []R, err error) {
	b := db.OwnBatch(time.Minute)
	b.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, pg.Millis(pg.OperatorWait))
	for _, lock := range v.locks {
		b.Queue(lock, pg.IDArgs(sel.IDs))
	}
	sql, args := v.query(sel)
	if len(v.locks) == 0 {
		sql += ` FOR UPDATE OF v`
	}
	pg.Each(b.Queue(sql, args...), func(rows pgx.Rows) error {
		row, err := v.read(rows)
		locked = append(locked, row)
		return err
	})
	tx, err = db.Begin(ctx, b)
	return tx, locked, err
}

// pointerTo is the record whose lists hold a T.
type pointerTo[T any] interface {
	*T
	record
}

// readView returns the selected rows.
func readView[T any, R pointerTo[T]](ctx context.Context, db *pg.DB, v *view[R], sel selection) ([]T, error) {
	items := []T{}
	err := v.each(ctx, db, sel, func(r R) { items = append(items, *r) })
	return items, err
}

// scanAll is [pg.Collect] for a type whose fields are not just the columns in order.
func scanAll[T any](ctx context.Context, db *pg.DB, scan func(pgx.Rows, *T) error, sql string, args ...any) ([]T, error) {
	all := []T{}
	err := db.Read(ctx, func(rows pgx.Rows) error {
		all = append(all, *new(T))
		return scan(rows, &all[len(all)-1])
	}, sql, args...)
	if err != nil {
		return []T{}, err
	}
	return all, nil
}
