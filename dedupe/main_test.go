package dedupe_test

import (
	"cmp"
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	content = dedupe.FingerprintOf("tasks.place", []byte(`{"cents":100}`))
	other   = dedupe.FingerprintOf("tasks.place", []byte(`{"cents":200}`))
	levels  = []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}
)

// rig has a table with no unique constraint, so that a duplicate shows.
type rig struct {
	*testenv.Env
	t *testing.T
}

func newRig(t *testing.T) *rig {
	t.Helper()
	t.Parallel()
	r := &rig{testenv.NewMigrated(t), t}
	r.Exec(`CREATE TABLE orders (id serial, key text)`)
	return r
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) inbox(cfg dedupe.Config) *dedupe.Inbox {
	r.t.Helper()
	cfg.Pool, cfg.Name, cfg.Logger = cmp.Or(cfg.Pool, r.Pool), cmp.Or(cfg.Name, "orders"), testenv.Logger(r.t)
	inbox, err := dedupe.New(cfg)
	r.check(err)
	return inbox
}

func (r *rig) key(key string) context.Context { return semel.WithKey(r.t.Context(), key) }

func (r *rig) wantOrders(want int) {
	r.t.Helper()
	if got := r.Count(`SELECT count(*) FROM orders`); got != want {
		r.t.Errorf("%d orders, want %d", got, want)
	}
}

// place returns another id each time that it runs.
func place(ctx context.Context, tx pgx.Tx) (id int, err error) {
	err = tx.QueryRow(ctx, `INSERT INTO orders (key) VALUES ($1) RETURNING id`, semel.FromContext(ctx).Key).Scan(&id)
	return id, err
}

// claimAndPlace is the transaction of a hand-written worker.
func (r *rig) claimAndPlace(ctx context.Context, inbox *dedupe.Inbox, level pgx.TxIsoLevel, fingerprint dedupe.Fingerprint) (fresh bool, err error) {
	err = pgx.BeginTxFunc(ctx, r.Pool, pgx.TxOptions{IsoLevel: level}, func(tx pgx.Tx) error {
		if fresh, err = inbox.Claim(ctx, tx, fingerprint); fresh {
			_, err = place(ctx, tx)
		}
		return err
	})
	return fresh, err
}
