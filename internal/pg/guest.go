package pg

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Guest is Semel's statements in a transaction that is somebody else's. They
// leave its settings as they were, except that its commit waits for the disk.
type Guest struct {
	db *DB
	tx pgx.Tx
}

// Guest returns the way into tx.
func (db *DB) Guest(tx pgx.Tx) Guest { return Guest{db, tx} }

// In calls work with tx, or if that is nil with a transaction of its own, which
// it commits unless work fails.
func (db *DB) In(ctx context.Context, tx pgx.Tx, work func(Guest) error) error {
	if tx != nil {
		return work(Guest{db, tx})
	}
	own, err := db.Begin(ctx, db.OwnBatch(time.Minute))
	if err != nil {
		return err
	}
	defer own.End(ctx)
	if err := work(Guest{db, own.tx}); err != nil {
		db.closeReadOnly(err)
		return err
	}
	return own.Commit(ctx, db.NewBatch())
}

// Send runs statements in one round trip, planned by index.
func (g Guest) Send(ctx context.Context, fill func(*Batch)) error {
	b := g.db.ByIndex()
	fill(b)
	b.unpin()
	return b.SendAsGuest(ctx, g.tx)
}
