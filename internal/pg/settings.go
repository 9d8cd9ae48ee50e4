package pg

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// Durable makes a transaction's commit wait for the disk, whatever the server, the role or the
// session says. It keeps a stronger setting, and ends with the transaction, as a pooler needs.
const Durable = `set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)`

// A transaction that Semel begins shows that in pg_locks, with a shared advisory lock that nobody
// waits for. Its first key is MarkClass, and its second one of the other two.
const (
	MarkClass = `hashtext('semel {schema}')`
	// MarkOwn is for a transaction in which only Semel's statements run.
	MarkOwn = "1"
	// MarkShared is for one that it lends to the user's code.
	MarkShared = "2"
)

// Mark takes that lock. It is always true.
func Mark(kind string) string {
	return `pg_advisory_xact_lock_shared(` + MarkClass + `, ` + kind + `) IS NOT NULL`
}

// versionGuard is the function that fails with CodeOtherVersion.
const versionGuard = "require_version"

// RequireVersion has each transaction refuse a schema of any other version. It is for
// programs that have no start at which to check that, and that a migration does not wait for.
func (db *DB) RequireVersion(version int) { db.version = version }

func (b *Batch) checkVersion() {
	if b.DB.version != 0 {
		b.Queue(`SELECT {schema}.`+versionGuard+`($1::int)`, b.DB.version)
	}
}

// BeginBatch starts the batch that opens a transaction.
func (db *DB) BeginBatch(options pgx.TxOptions) *Batch {
	b := db.NewBatch()
	b.Pgx.BeginTx(options)
	b.checkVersion()
	return b
}

// SendAsGuest writes in a transaction that the user's code began and will commit. That
// commit then waits for the disk, since what follows from these rows cannot be taken back.
func (b *Batch) SendAsGuest(ctx context.Context, tx pgx.Tx) error {
	whole := b.DB.NewBatch()
	whole.checkVersion()
	whole.Queue(`SELECT ` + Durable)
	whole.Pgx.QueuedQueries = append(whole.Pgx.QueuedQueries, b.Pgx.QueuedQueries...)
	return explain(whole.SendOn(ctx, tx))
}
