package store

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// operatorWait is how long an action waits for a row that a worker has locked.
const operatorWait = time.Second

// Record is what operators see alike in a task, an effect and a message.
type Record struct {
	ID ID
	// Version changes when a decision about the record would be out of date.
	Version                   string
	Consumer, Scope, Key, Hop string
	State, Reason, Error      string
	CreatedAt                 time.Time
}

const recordColumns = `id, version, consumer, scope, key, hop, shown_state, shown_reason, coalesce(error, ''), created_at`

func (r *Record) targets(more ...any) []any {
	return append([]any{&r.ID, &r.Version, &r.Consumer, &r.Scope, &r.Key, &r.Hop, &r.State, &r.Reason, &r.Error, &r.CreatedAt}, more...)
}

// Selection picks rows of a View. The caller sets only what the view has.
type Selection struct {
	IDs                  []ID
	Scope                *string
	Consumer, Key, Root  string
	State, Reason, Error string
	Subjects             string // a regular expression
	Name, Stream         string
	Since, Before        time.Time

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
	AfterID   ID
	Limit     int // 0 is none
	// Bodies asks for payloads, headers, inputs and outputs.
	Bodies bool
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
func (c *conditions) identity(sel Selection, id, hasKey string) {
	c.add(sel.IDs != nil, id+` = ANY (?::uuid[])`, idArgs(sel.IDs))
	c.add(sel.Scope != nil, `scope = ?::text`, sel.Scope)
	// The concatenation keeps the planner off the indexes of consumers.
	c.add(sel.Consumer != "", `consumer || '' = ?::text`, sel.Consumer)
	c.add(sel.Key != "", hasKey, sel.Key)
}

// View is a table as operators see it.
type View[R any] struct {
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

func (v *View[R]) query(sel Selection) (string, []any) {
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
	c.add(sel.CreatedAt != nil, `created_at = ANY (?::timestamptz[])`, timeArgs(sel.CreatedAt))
	c.add(sel.SentBy != nil, `created_at = ANY (ARRAY(`+sendingTimes+`))`, sel.SentBy)
	if sel.Root != "" {
		c.underRoot(sel.Root, v.hasEnvelope)
	}
	if sel.SkipWaiting {
		c.terms = append(c.terms, `shown_state <> 'waiting'`)
	}
	if sel.Open {
		c.terms = append(c.terms, `id = ANY (ARRAY(`+openEffects+`))`)
	}
	if sel.Undecided {
		c.terms = append(c.terms, `shown_reason <> ''`)
	}
	if !sel.AfterID.IsZero() {
		c.add(true, `created_at >= ?::timestamptz`, sel.AfterTime)
		c.add(true, fmt.Sprintf(`(created_at > $%d::timestamptz OR id > ?::uuid)`, len(c.args)), sel.AfterID.arg())
	}
	// Given an ORDER BY that an index has, the planner may walk all of that
	// index in search of a few rows. Only the sent messages need one.
	order := `created_at + interval '0'`
	if sel.State == "sent" {
		order = "created_at"
	}
	bodies := `NULL::bytea, NULL::bytea`
	if sel.Bodies {
		bodies = v.bodies[0] + ", " + v.bodies[1]
	}
	return fmt.Sprintf(`SELECT %s, %s, %s FROM (%s) v WHERE %s ORDER BY %s, id LIMIT nullif($%d::int, 0)`,
		recordColumns, v.columns, bodies, v.from, &c, order, len(c.args)+1), append(c.args, sel.Limit)
}

// Each calls visit with every selected row.
func (v *View[R]) Each(ctx context.Context, s *Store, sel Selection, visit func(R)) error {
	sql, args := v.query(sel)
	return s.read(ctx, func(rows pgx.Rows) error {
		row, err := v.scan(rows)
		if err == nil {
			visit(row)
		}
		return err
	}, sql, args...)
}

// Lock begins a transaction that locks the rows with sel's IDs, and returns
// them as they are under the locks.
func (v *View[R]) Lock(ctx context.Context, s *Store, sel Selection) (tx *Tx, locked []R, err error) {
	b := s.own(time.Minute)
	b.queue(`SELECT set_config('lock_timeout', $1::text, true)`, millis(operatorWait))
	for _, lock := range v.locks {
		b.queue(lock, idArgs(sel.IDs))
	}
	sql, args := v.query(sel)
	if len(v.locks) == 0 {
		sql += ` FOR UPDATE OF v`
	}
	each(b.queue(sql, args...), func(rows pgx.Rows) error {
		row, err := v.scan(rows)
		locked = append(locked, row)
		return err
	})
	tx, err = s.Begin(ctx, b)
	return tx, locked, err
}

func timeArgs(times []time.Time) []pgtype.Timestamptz {
	args := make([]pgtype.Timestamptz, len(times))
	for i, t := range times {
		args[i] = timeArg(t)
	}
	return args
}

// nullTime scans NULL as the zero time.
type nullTime struct{ into *time.Time }

func (n nullTime) ScanTimestamptz(v pgtype.Timestamptz) error {
	*n.into = v.Time
	return nil
}

// collect reads rows whose columns are in the order of R's fields.
func collect[R any](ctx context.Context, s *Store, sql string, args ...any) ([]R, error) {
	all := []R{}
	err := s.read(ctx, func(rows pgx.Rows) error {
		row, err := pgx.RowToStructByPos[R](rows)
		all = append(all, row)
		return err
	}, sql, args...)
	if err != nil {
		return nil, err
	}
	return all, nil
}

// Now is Postgres's time.
func (s *Store) Now(ctx context.Context) (now time.Time, err error) {
	err = s.read(ctx, func(rows pgx.Rows) error { return rows.Scan(&now) }, `SELECT clock_timestamp()`)
	return now, err
}

// Common returns r, for code that takes the records of any view.
func (r *Record) Common() *Record { return r }
