// Package pg is how Semel talks to Postgres: batches, transactions, the line for
// connections, cursors and gathered writes. It knows no table. Each feature keeps its
// statements beside its rules, in files named *_sql.go, and adds them to a [Batch].
//
// Every statement names its schema, casts its parameters and sets nothing for longer
// than a transaction, so that it works through a transaction pooler and in each of
// pgx's query modes. docs/architecture.md gives the order in which rows are locked.
package pg
