package task

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/pg"
)

// TaskSettings shape a transaction that a handler shares.
type TaskSettings struct {
	Isolation pgx.TxIsoLevel
	// Idle is how long the client may be silent before Postgres ends the
	// transaction, which frees the keys of a frozen worker.
	Idle time.Duration
	// ClaimWait is how long a claim waits for a key that is locked elsewhere.
	ClaimWait time.Duration
	// SaveRole makes RestoreRole work.
	SaveRole bool
}

// taskSettings saves the session's lock timeout, for Claimed to put back, and
// sets the claim's own and the idle timeout from two parameters. It also makes the
// transaction durable, and marks it. It is always true, so that it can stand in a WHERE.
func taskSettings(claimWait, idle string) string {
	return `CASE WHEN set_config('semel.lock_timeout', current_setting('lock_timeout'), true) <> '' THEN
		set_config('lock_timeout', ` + claimWait + `::text, true) <> '' AND
		set_config('idle_in_transaction_session_timeout', ` + idle + `::text, true) <> '' AND
		` + pg.Durable + ` <> '' AND ` + pg.Mark(pg.MarkShared) + ` END`
}

var setTask = `SELECT ` + taskSettings("$1", "$2")

// taskBatch starts the batch that opens a task's transaction.
func taskBatch(db *pg.DB, settings TaskSettings) *pg.Batch {
	b := beginTask(db, settings)
	b.Queue(setTask, pg.Millis(settings.ClaimWait), pg.Millis(settings.Idle))
	return b
}

func beginTask(db *pg.DB, settings TaskSettings) *pg.Batch {
	b := db.BeginBatch(pgx.TxOptions{IsoLevel: settings.Isolation})
	if settings.SaveRole {
		b.Queue(`SELECT set_config('semel.role', current_setting('role'), true)`)
	}
	return b
}

// sameTransaction fails with CodeTxEnded if this is no longer the transaction that
// TaskBatch began. It makes it durable again, whatever the handler has set.
const sameTransaction = `CASE WHEN current_setting('semel.lock_timeout', true) <> '' THEN ` + pg.Durable + ` <> '' ELSE {schema}.fail('` + pg.CodeTxEnded + `') END`

// closing starts the batch that ends a task's transaction. It fails with
// CodeTxEnded if the handler has ended that. Its statements are planned by index,
// and the user's settings are back before COMMIT runs the deferred triggers.
func closing(db *pg.DB) *pg.Batch {
	b := db.NewBatch()
	b.Queue(`SELECT ` + sameTransaction + `, ` + pg.PinPlans)
	b.Pinned = true
	return b
}

// lockGroups waits up to wait for the other groups of a handler, in any process.
func lockGroups(b *pg.Batch, name string, wait time.Duration) {
	b.LimitLockWait(wait)
	b.Lock(name)
}

// restoreRole returns to the role that the transaction began with. It is a round
// trip of its own, because a batch is prepared before any of it runs.
func restoreRole(ctx context.Context, t *pg.Tx) error {
	_, err := t.Pgx().Exec(ctx, `SELECT set_config('role', role, true) FROM current_setting('semel.role', true) AS role WHERE role <> ''`)
	return err
}
