package sqltx

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
)

// pgx's own driver works only on connections that it has opened or acquired itself.

type connector struct {
	*session
	// whole is set if a transaction is to be the session's own, and not a savepoint.
	whole bool
}

func (c connector) Connect(context.Context) (driver.Conn, error) { return &conn{connector: c}, nil }
func (c connector) Driver() driver.Driver                        { return c }
func (c connector) Open(string) (driver.Conn, error)             { return &conn{connector: c}, nil }

// conn stands for a connection. All those of a session share one.
type conn struct {
	connector
	// savepoint is the one that is open on it, and level the session's depth inside that.
	savepoint pgx.Tx
	level     int
	hasRun    bool
}

var errOuterTx = semel.Permanent(errors.New("semel: a transaction of sqltx.DB was used while a later one was open; " +
	"they are savepoints of one transaction, so the later must end first"))

// run keeps an outer savepoint's statements out of an inner one, whose rollback would undo them.
func (c *conn) run(ctx context.Context, statement func() error) error {
	return c.do(ctx, func() error {
		if c.savepoint != nil && c.level != c.depth {
			return errOuterTx
		}
		c.hasRun = true
		return statement()
	})
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (result driver.Result, err error) {
	err = c.run(ctx, func() error {
		tag, err := c.tx.Exec(ctx, query, valuesOf(args)...)
		result = driver.RowsAffected(tag.RowsAffected())
		return err
	})
	return result, err
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (result driver.Rows, err error) {
	err = c.run(ctx, func() error {
		rows, err := c.tx.Query(ctx, query, append([]any{binaryTypes}, valuesOf(args)...)...)
		if err == nil {
			result, err = readAll(rows, c.tx.Conn().TypeMap())
		}
		return err
	})
	return result, err
}

func valuesOf(args []driver.NamedValue) []any {
	values := make([]any, len(args))
	for i, arg := range args {
		values[i] = arg.Value
	}
	return values
}

// CheckNamedValue leaves every argument to pgx, which also takes slices and driver.Valuer.
func (*conn) CheckNamedValue(*driver.NamedValue) error { return nil }

func (*conn) Close() error { return nil }

func (c *conn) Begin() (driver.Tx, error) { return c.BeginTx(context.Background(), driver.TxOptions{}) }

func (c *conn) BeginTx(ctx context.Context, options driver.TxOptions) (driver.Tx, error) {
	if c.whole {
		return wholeTx{c}, nil
	}
	return savepointTx{c}, c.do(ctx, func() (err error) {
		if err := c.checkIsolation(ctx, sql.IsolationLevel(options.Isolation)); err != nil {
			return err
		}
		if c.savepoint, err = c.tx.Begin(ctx); err != nil {
			return err
		}
		c.depth++
		if c.level = c.depth; options.ReadOnly {
			_, err = c.tx.Exec(ctx, `SET TRANSACTION READ ONLY`) // It ends with the savepoint.
		}
		return err
	})
}

// checkIsolation refuses a level that the transaction does not give, since a savepoint cannot raise it.
func (c *conn) checkIsolation(ctx context.Context, want sql.IsolationLevel) error {
	if want <= sql.LevelReadCommitted {
		return nil
	}
	var has pgx.TxIsoLevel
	if err := c.tx.QueryRow(ctx, `SELECT current_setting('transaction_isolation')`).Scan(&has); err != nil {
		return err
	}
	if has == pgx.Serializable || has == pgx.RepeatableRead && want <= sql.LevelSnapshot {
		return nil
	}
	return semel.Permanent(fmt.Errorf("semel: a transaction of sqltx.DB asks for the isolation %s, and the task's has %s; set Config.Isolation",
		strings.ToLower(want.String()), has))
}

type wholeTx struct{ *conn }

func (wholeTx) Commit() error { return nil }

// Rollback spoils the transaction, so that even an owner who is not Semel cannot commit it.
func (t wholeTx) Rollback() error {
	return t.doDetached(func(ctx context.Context) error {
		if t.hasRun {
			t.rolledBack = true
			_, _ = t.tx.Exec(ctx, `SELECT 'its *sql.Tx was rolled back'::boolean`) // It is meant to fail.
		}
		return nil
	})
}

type savepointTx struct{ *conn }

func (t savepointTx) Rollback() error { return t.end(t.savepoint.Rollback) }

// Commit rolls back after a failed statement, as that of a real transaction does.
func (t savepointTx) Commit() error {
	var failed error
	err := t.end(func(ctx context.Context) error {
		if t.tx.Conn().PgConn().TxStatus() != 'E' {
			return t.savepoint.Commit(ctx)
		}
		failed = pgx.ErrTxCommitRollback
		return t.savepoint.Rollback(ctx)
	})
	return cmp.Or(err, failed)
}

// end leaves a savepoint counted as open unless it has ended well, and was the innermost.
func (t savepointTx) end(end func(context.Context) error) error {
	defer func() { t.savepoint = nil }()
	return t.doDetached(func(ctx context.Context) error {
		if t.level != t.depth {
			return errOuterTx
		}
		err := end(ctx)
		if err == nil {
			t.depth--
		}
		return err
	})
}

// Prepare sends nothing, since pgx prepares statements as its configuration says.
func (c *conn) Prepare(query string) (driver.Stmt, error) { return stmt{c, query}, nil }

type stmt struct {
	conn  *conn
	query string
}

func (stmt) Close() error  { return nil }
func (stmt) NumInput() int { return -1 }

func (stmt) Exec([]driver.Value) (driver.Result, error) { return nil, errors.ErrUnsupported }
func (stmt) Query([]driver.Value) (driver.Rows, error)  { return nil, errors.ErrUnsupported }

func (s stmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return s.conn.ExecContext(ctx, s.query, args)
}

func (s stmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return s.conn.QueryContext(ctx, s.query, args)
}
