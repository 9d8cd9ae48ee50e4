package sqltx_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/sqltx"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var must = testenv.Must

type rig struct {
	*testenv.Env
	t     *testing.T
	inbox *dedupe.Inbox
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{Env: testenv.NewMigrated(t), t: t}
	r.Exec(`CREATE TABLE notes (text text UNIQUE)`)
	var err error
	r.inbox, err = dedupe.New(dedupe.Config{Pool: r.Pool, Name: "notes", Logger: testenv.Logger(t)})
	must(t, err)
	return r
}

// handle runs a handler under a new key.
func (r *rig) handle(handler func(ctx context.Context, tx pgx.Tx) error) error {
	_, err := dedupe.Do(semel.WithKey(r.t.Context(), semel.NewKey()), r.inbox, dedupe.Fingerprint{},
		func(ctx context.Context, tx pgx.Tx) (int, error) { return 0, handler(ctx, tx) })
	return err
}

func (r *rig) notes() string {
	return testenv.Value[string](r.Env, `SELECT coalesce(string_agg(text, ' ' ORDER BY text), '') FROM notes`)
}

type execer interface {
	Exec(query string, args ...any) (sql.Result, error)
}

func note(in execer, text string) error {
	_, err := in.Exec(`INSERT INTO notes VALUES ($1)`, text)
	return err
}

// service owns its transaction, as code that was written for a *sql.DB does.
func service(db *sql.DB, text string, then func(*sql.Tx) error) error {
	tx, err := db.Begin()
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if err := errors.Join(note(tx, text), then(tx)); err != nil {
		return err
	}
	return tx.Commit()
}

var errChangedMind = errors.New("changed my mind")

func succeed(*sql.Tx) error { return nil }
func fail(*sql.Tx) error    { return errChangedMind }

func TestWritesCommitWithTheTaskAndNeverWithoutIt(t *testing.T) {
	for name, c := range map[string]struct {
		handler     func(pgx.Tx) error
		notes, says string
	}{
		"no commit": {handler: func(tx pgx.Tx) error { return note(sqltx.Tx(tx), "a") }, notes: "a"},
		"a commit, and then a failure": {handler: func(tx pgx.Tx) error {
			whole := sqltx.Tx(tx)
			return errors.Join(note(whole, "a"), whole.Commit(), errChangedMind)
		}, says: "changed my mind"},
		"a commit, and then more": {handler: func(tx pgx.Tx) error {
			whole := sqltx.Tx(tx)
			defer func() { _ = whole.Rollback() }()
			return errors.Join(note(whole, "a"), whole.Commit(), note(sqltx.Tx(tx), "b"))
		}, notes: "a b"},
		"a commit in SQL": {handler: func(tx pgx.Tx) error {
			whole := sqltx.Tx(tx)
			err := note(whole, "a")
			_, refused := whole.Exec(`COMMIT`)
			return errors.Join(err, refused)
		}, says: "cannot be ended by hand"},
		"a rollback that is not reported": {handler: func(tx pgx.Tx) error {
			whole := sqltx.Tx(tx)
			return errors.Join(note(whole, "a"), whole.Rollback())
		}, says: "was rolled back, but its handler returned no error"},
		"rows left open": {handler: func(tx pgx.Tx) error {
			whole := sqltx.Tx(tx)
			_, err := whole.Query(`SELECT generate_series(1, 1000)`)
			return errors.Join(err, note(whole, "a"))
		}, notes: "a"},
		"services": {handler: func(tx pgx.Tx) error {
			db := sqltx.DB(tx)
			_, _ = service(db, "undone", fail), service(db, "a", succeed)
			_ = service(db, "a", succeed) // It breaks the constraint.
			return service(db, "b", func(*sql.Tx) error {
				_ = service(db, "undone inside", fail)
				return service(db, "c", succeed)
			})
		}, notes: "a b c"},
		"a service that commits after a failed statement": {handler: func(tx pgx.Tx) error {
			db := sqltx.DB(tx)
			err := service(db, "undone", func(tx *sql.Tx) error { _ = note(tx, "undone"); return nil })
			return note(db, fmt.Sprint(errors.Is(err, pgx.ErrTxCommitRollback)))
		}, notes: "true"},
		"a service, and then a failure": {handler: func(tx pgx.Tx) error {
			return errors.Join(service(sqltx.DB(tx), "a", succeed), errChangedMind)
		}, says: "changed my mind"},
		"a transaction left open": {handler: func(tx pgx.Tx) error {
			open, err := sqltx.DB(tx).Begin()
			t.Cleanup(func() { _ = open.Commit() })
			return errors.Join(err, note(open, "a"))
		}, says: "commit it or roll it back"},
		"an outer transaction inside an inner": {handler: func(tx pgx.Tx) error {
			db := sqltx.DB(tx)
			return service(db, "a", func(outer *sql.Tx) error {
				return service(db, "b", func(*sql.Tx) error { return note(outer, "c") })
			})
		}, says: "the later must end first"},
		"a higher isolation": {handler: func(tx pgx.Tx) error {
			_, err := sqltx.DB(tx).BeginTx(context.Background(), &sql.TxOptions{Isolation: sql.LevelSerializable})
			return err
		}, says: "asks for the isolation serializable, and the task's has read committed"},
		"a read-only transaction": {handler: func(tx pgx.Tx) error {
			db := sqltx.DB(tx)
			reading, err := db.BeginTx(context.Background(), &sql.TxOptions{ReadOnly: true})
			if err != nil {
				return err
			}
			refused := note(reading, "a") != nil
			return errors.Join(reading.Rollback(), note(db, fmt.Sprint(refused)))
		}, notes: "true"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			err := r.handle(func(_ context.Context, tx pgx.Tx) error { return c.handler(tx) })
			if r.notes() != c.notes || (err == nil) != (c.says == "") || !strings.Contains(fmt.Sprint(err), c.says) {
				t.Errorf("the notes are %q, and the error is: %v", r.notes(), err)
			}
		})
	}
}

func TestNothingWorksOnceTheHandlerHasReturned(t *testing.T) {
	r := newRig(t)
	ledger, err := effect.NewLedger(effect.Config{Pool: r.Pool, Name: "notes", Logger: testenv.Logger(t)})
	must(t, err)
	var kept []execer
	var lent pgx.Tx
	_, err = effect.Transact(ledger.Context(semel.WithKey(t.Context(), "k")), "note", func(_ context.Context, tx pgx.Tx) (int, error) {
		kept, lent = []execer{sqltx.Tx(tx), sqltx.DB(tx)}, tx
		return 0, errors.Join(note(kept[0], "a"), note(kept[1], "b"))
	})
	must(t, err)
	for i, late := range append(kept, sqltx.Tx(lent), sqltx.DB(lent)) {
		if note(late, fmt.Sprint("late ", i)) == nil {
			t.Errorf("%T wrote after its handler had returned", late)
		}
	}
	if r.notes() != "a b" {
		t.Errorf("the notes are %q", r.notes())
	}
}

func TestValuesAreThoseOfPgxsOwnDriver(t *testing.T) {
	r := newRig(t)
	r.Exec(`CREATE TYPE mood AS ENUM ('calm')`)
	const query = `SELECT true, 1::int2, 2::int4, 9007199254740993, 0.1::float4, 0.1::float8, 'NaN'::numeric, 1.10::numeric, 'é', 'x'::char(3),
		'\x00ff'::bytea, ''::bytea, NULL::int, '2027-01-02'::date, '2027-01-02 03:04:05.000006'::timestamp, '2027-01-02 03:04+01'::timestamptz,
		'infinity'::timestamptz, '03:04'::time, '1 day'::interval, '{"a": 1}'::json, '{"a":1}'::jsonb, '{1,NULL}'::int[], 'calm'::mood,
		'00000000-0000-0000-0000-000000000001'::uuid, '10.0.0.1'::inet, 26::oid, $1::text[], $2::text, $3::bytea`
	read := func(rows *sql.Rows, err error) (values []any) {
		must(t, err)
		defer rows.Close()
		columns, err := rows.ColumnTypes()
		must(t, err)
		for _, column := range columns {
			values = append(values, new(any), column.DatabaseTypeName())
		}
		var targets []any
		for i := 0; i < len(values); i += 2 {
			targets = append(targets, values[i])
		}
		rows.Next()
		must(t, rows.Scan(targets...))
		return values
	}
	args := []any{[]string{"a b", ""}, sql.NullString{}, []byte{0}}
	direct := stdlib.OpenDBFromPool(r.Pool)
	defer direct.Close()
	want := read(direct.Query(query, args...))
	must(t, r.handle(func(_ context.Context, tx pgx.Tx) error {
		prepared, err := sqltx.Tx(tx).Prepare(query)
		must(t, err)
		for i, got := range read(prepared.Query(args...)) {
			if !reflect.DeepEqual(got, want[i]) {
				t.Errorf("column %d: got %#v, want %#v", i/2+1, reflect.Indirect(reflect.ValueOf(got)), reflect.Indirect(reflect.ValueOf(want[i])))
			}
		}
		return prepared.Close()
	}))
}
