// Package sqltx joins Semel to code that uses database/sql, such as GORM, sqlc, sqlx, bun and ent.
//
// [Tx] and [DB] give such code the transaction of a handler, a hook or a middleware. [Pgx] goes
// the other way, and lets Semel write in a transaction that such code has begun.
package sqltx

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
)

// Tx returns tx itself as a *sql.Tx, which works until the handler returns.
//
// The transaction is still the task's. Commit ends only the *sql.Tx, and its writes commit with the
// task. Rollback cannot undo them alone, so it fails the task. For code that begins, commits
// and rolls back by itself, use [DB].
func Tx(tx pgx.Tx) *sql.Tx {
	s := newSession(tx)
	db := sql.OpenDB(connector{s, true})
	defer db.Close() // A transaction outlives that.
	ctx, cancel := context.WithCancel(context.Background())
	whole, _ := db.BeginTx(ctx, nil) // It sends nothing, and so cannot fail.
	s.whenReturned(cancel)
	return whole
}

// DB returns a *sql.DB whose every statement runs in tx, until the handler returns.
//
// A transaction that is begun on it is a savepoint, and one that is begun while another is open
// lies inside that one. One that is still open when the handler returns fails the task.
func DB(tx pgx.Tx) *sql.DB {
	s := newSession(tx)
	db := sql.OpenDB(connector{s, false})
	s.whenReturned(func() { _ = db.Close() })
	return db
}

// Pgx returns a transaction of pgx's driver or of lib/pq in the form that Semel's functions take,
// such as Outbox.Enqueue, Client.Signal and Inbox.Claim. It is of no other use.
func Pgx(tx *sql.Tx) pgx.Tx {
	if tx == nil {
		return nil
	}
	return guest{tx: tx}
}
