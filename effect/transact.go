package effect

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/journal"
)

// Transact commits your writes in mid-task, once. It is a [Memo] whose value is stored in
// the transaction that fn is given, so a rerun gets the value and does not call fn. The
// writes stand even if the task never ends.
//
// If fn returns an error, the transaction is rolled back. fn is called again after a
// deadlock or a serialisation failure, so it must make no outside call. Effects, memos
// and waits are refused inside it.
func Transact[T any](ctx context.Context, name string, fn func(ctx context.Context, tx pgx.Tx) (T, error)) (T, error) {
	var fresh T
	return remember(ctx, &fresh, journal.Memo{Name: name, Transact: func(ctx context.Context, tx pgx.Tx) (err error) {
		fresh, err = fn(ctx, tx)
		return err
	}})
}
