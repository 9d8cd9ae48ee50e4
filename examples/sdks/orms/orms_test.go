package orms

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jmoiron/sqlx"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/semeltest"
	"github.com/semel/semel/sqltx"
)

func TestMain(m *testing.M) { testenv.MainForSemeltest(m) }

// Line is refused by its table if it has no name.
type Line struct {
	ID   int
	Name string
}

var errUndo = errors.New("undo")

// Each function must leave the lines "inner", "last" and "outer", and none of those that it rolls back.

func withGORM(ctx context.Context, tx pgx.Tx) error {
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: sqltx.DB(tx)}), &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return err
	}
	db = db.WithContext(ctx)
	add := func(db *gorm.DB, name string) error { return db.Create(&Line{Name: name}).Error }
	err = db.Transaction(func(db *gorm.DB) error {
		if db.Transaction(func(db *gorm.DB) error { return errors.Join(add(db, "undone"), add(db, "")) }) == nil {
			return errors.New("a line with no name was taken")
		}
		return errors.Join(add(db, "outer"), db.Transaction(func(db *gorm.DB) error { return add(db, "inner") }))
	})
	if err != nil {
		return err
	}
	err = db.Transaction(func(db *gorm.DB) error {
		return errors.Join(db.Transaction(func(db *gorm.DB) error { return add(db, "undone with its outer") }), errUndo)
	})
	if !errors.Is(err, errUndo) || add(db, "") == nil {
		return errors.New("an error was lost")
	}
	var outer Line
	return errors.Join(db.First(&outer, "name = ?", "outer").Error, add(db, "last"))
}

func withSqlx(ctx context.Context, tx pgx.Tx) error {
	db := sqlx.NewDb(sqltx.DB(tx), "pgx")
	add := func(to sqlx.ExtContext, name string) error {
		_, err := sqlx.NamedExecContext(ctx, to, `INSERT INTO lines (name) VALUES (:name)`, Line{Name: name})
		return err
	}
	transaction := func(body func(*sqlx.Tx) error) error {
		tx, err := db.BeginTxx(ctx, nil)
		if err != nil {
			return err
		}
		if err := body(tx); err != nil {
			return errors.Join(err, tx.Rollback())
		}
		return tx.Commit()
	}
	err := transaction(func(tx *sqlx.Tx) error {
		if transaction(func(tx *sqlx.Tx) error { return errors.Join(add(tx, "undone"), add(tx, "")) }) == nil {
			return errors.New("a line with no name was taken")
		}
		return errors.Join(add(tx, "outer"), transaction(func(tx *sqlx.Tx) error { return add(tx, "inner") }))
	})
	if err != nil {
		return err
	}
	err = transaction(func(*sqlx.Tx) error {
		return errors.Join(transaction(func(tx *sqlx.Tx) error { return add(tx, "undone with its outer") }), errUndo)
	})
	if !errors.Is(err, errUndo) {
		return errors.New("an error was lost")
	}
	var outer Line
	return errors.Join(db.GetContext(ctx, &outer, `SELECT * FROM lines WHERE name = $1`, "outer"), add(db, "last"))
}

func TestNestedTransactionsCommitOnceWithTheTask(t *testing.T) {
	for name, write := range map[string]func(context.Context, pgx.Tx) error{"GORM": withGORM, "sqlx": withSqlx} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			semeltest.Drill(t, func(env *semeltest.Env) func() error {
				env.Exec(`CREATE TABLE lines (id serial PRIMARY KEY, name text CHECK (name <> ''))`)
				env.Worker("lines", func(cfg consumer.Config) (*consumer.Worker, error) {
					w, err := consumer.New(cfg)
					if err != nil {
						return nil, err
					}
					consumer.Handle(w, "tasks.write", func(ctx context.Context, tx pgx.Tx, _ *consumer.Task[string]) (string, error) {
						return "", write(ctx, tx)
					})
					return w, nil
				})
				env.Submit("tasks.write", "k", "")
				return func() error {
					var got string
					err := env.Pool.QueryRow(t.Context(), `SELECT coalesce(string_agg(name, ',' ORDER BY name), '') FROM lines`).Scan(&got)
					if err == nil && got != "inner,last,outer" {
						err = fmt.Errorf("the lines are %q", got)
					}
					return err
				}
			})
		})
	}
}
