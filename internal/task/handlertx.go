package task

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/semel/semel"
)

var (
	errNotYours = errors.New("semel: a handler's transaction commits when the handler returns nil and rolls back when it returns an error; it cannot be ended by hand")

	// endsTx catches the honest mistake before it does harm. What slips past is
	// noticed afterwards, and holds the task.
	endsTx = regexp.MustCompile(`(?i)^\s*(commit|end|abort|rollback)(\s+(work|transaction))?(\s+and\s+(no\s+)?chain)?\s*(;|$)`)
)

// handlerTx is a transaction as the user's code sees it. It cannot be ended, and
// it stops working when that code returns: its connection goes on to other
// tasks.
type handlerTx struct {
	pgx.Tx
	*loan
	savepoint bool
}

// loan is what a transaction shares with its savepoints.
type loan struct {
	returned atomic.Bool

	mu     sync.Mutex
	checks []func() error
}

func lend(tx pgx.Tx) *handlerTx { return &handlerTx{Tx: tx, loan: new(loan)} }

// OnReturn is for package sqltx. The error of check keeps the transaction from committing.
func (l *loan) OnReturn(check func() error) {
	l.mu.Lock()
	returned := l.returned.Load()
	if !returned {
		l.checks = append(l.checks, check)
	}
	l.mu.Unlock()
	if returned {
		_ = check() // It is too late to matter.
	}
}

func (l *loan) takeBack() (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, check := range l.checks {
		err = cmp.Or(err, check())
	}
	l.checks = nil
	l.returned.Store(true)
	return err
}

// lendTo lends tx to the user's code, and takes it back.
func (e *Engine) lendTo(tx pgx.Tx, code func(pgx.Tx) error) error {
	lent := lend(tx)
	defer func() { _ = lent.takeBack() }() // In case the code ends its goroutine.
	err := e.Contain(func() error { return code(lent) })
	return afterUse(tx, cmp.Or(err, lent.takeBack()))
}

var (
	// ErrTxEnded says that a handler has committed or rolled back by hand.
	ErrTxEnded = errors.New("the handler ended its own transaction, so some of its writes may stand; check them before a redrive")
	errAborted = errors.New("a statement failed and the handler did not return its error, so the transaction cannot commit")
	errBusy    = errors.New("the handler returned with rows still open; close them")
	errLost    = errors.New("the connection to Postgres was lost while the handler ran")
)

// afterUse adds to the error of the user's code what that did to the transaction.
func afterUse(tx pgx.Tx, err error) error {
	conn := tx.Conn().PgConn()
	switch {
	case !conn.IsClosed() && conn.TxStatus() == 'I':
		return errors.Join(ErrTxEnded, err)
	case err != nil:
		return err
	case conn.IsClosed():
		return errLost
	case conn.TxStatus() == 'E':
		return errAborted
	case conn.IsBusy():
		return errBusy
	}
	return nil
}

func (t *handlerTx) allow(sql string) error {
	if t.returned.Load() {
		return pgx.ErrTxClosed
	}
	if t.Conn().PgConn().TxStatus() == 'I' { // Each statement would now commit by itself.
		return ErrTxEnded
	}
	if mayEndTx(sql) && endsTx.MatchString(sql) {
		return semel.Permanent(errNotYours)
	}
	return nil
}

// mayEndTx spares most statements the regular expression.
func mayEndTx(sql string) bool {
	for i := range len(sql) {
		if c := sql[i] | 0x20; sql[i] > ' ' {
			return c == 'c' || c == 'e' || c == 'a' || c == 'r'
		}
	}
	return false
}

func (t *handlerTx) end(ctx context.Context, end func(context.Context) error) error {
	if err := t.allow(""); err != nil {
		return err
	}
	if !t.savepoint {
		return semel.Permanent(errNotYours)
	}
	return end(ctx)
}

func (t *handlerTx) Commit(ctx context.Context) error   { return t.end(ctx, t.Tx.Commit) }
func (t *handlerTx) Rollback(ctx context.Context) error { return t.end(ctx, t.Tx.Rollback) }

func (t *handlerTx) Begin(ctx context.Context) (pgx.Tx, error) {
	if err := t.allow(""); err != nil {
		return nil, err
	}
	nested, err := t.Tx.Begin(ctx)
	if err != nil {
		return nil, err
	}
	return &handlerTx{Tx: nested, loan: t.loan, savepoint: true}, nil
}

func (t *handlerTx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	if err := t.allow(sql); err != nil {
		return pgconn.CommandTag{}, err
	}
	return t.Tx.Exec(ctx, sql, args...)
}

func (t *handlerTx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	if err := t.allow(sql); err != nil {
		return pgx.FailedBatchResults(new(pgx.Batch), err).Query()
	}
	return t.Tx.Query(ctx, sql, args...)
}

func (t *handlerTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	if err := t.allow(sql); err != nil {
		return pgx.FailedBatchResults(new(pgx.Batch), err).QueryRow()
	}
	return t.Tx.QueryRow(ctx, sql, args...)
}

func (t *handlerTx) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	err := t.allow("")
	for i := 0; err == nil && i < len(b.QueuedQueries); i++ {
		err = t.allow(b.QueuedQueries[i].SQL)
	}
	if err != nil {
		return pgx.FailedBatchResults(b, err)
	}
	return t.Tx.SendBatch(ctx, b)
}

func (t *handlerTx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	if err := t.allow(""); err != nil {
		return 0, err
	}
	return t.Tx.CopyFrom(ctx, table, columns, rows)
}

func (t *handlerTx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	if err := t.allow(sql); err != nil {
		return nil, err
	}
	return t.Tx.Prepare(ctx, name, sql)
}
