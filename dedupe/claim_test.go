package dedupe_test

import (
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel"
	"github.com/semel/semel/dedupe"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestClaimWaitsForTheOtherTransactionAndFollowsItsFate(t *testing.T) {
	r := newRig(t)
	inbox := r.inbox(dedupe.Config{})
	for _, level := range levels {
		for fate, end := range map[string]func(pgx.Tx) error{
			"commit":   func(tx pgx.Tx) error { return tx.Commit(t.Context()) },
			"rollback": func(tx pgx.Tx) error { return tx.Rollback(t.Context()) },
		} {
			ctx := r.key(string(level) + " " + fate)
			first, err := r.Pool.Begin(ctx)
			r.check(err)
			if fresh, err := inbox.Claim(ctx, first, content); !fresh || err != nil {
				t.Errorf("the first claim gave %v, %v", fresh, err)
			}
			second := make(chan bool, 1)
			go func() {
				fresh, err := r.claimAndPlace(ctx, inbox, level, content)
				for level != pgx.ReadCommitted && pg.Collision(err) && !fresh {
					fresh, err = r.claimAndPlace(ctx, inbox, level, content)
				}
				if err != nil {
					t.Error(err)
				}
				second <- fresh
			}()
			r.awaitWaiter()
			r.check(end(first))
			if fresh := testenv.Receive(t, "the second claim", second); fresh != (fate == "rollback") {
				t.Errorf("%s: after a %s, fresh is %v", level, fate, fresh)
			}
		}
	}
}

func TestClaimLeavesTheTransactionAsItWas(t *testing.T) {
	r := newRig(t)
	inbox, ctx := r.inbox(dedupe.Config{}), r.key("k")
	r.check(pgx.BeginFunc(ctx, r.Pool, func(tx pgx.Tx) error {
		settings := func() (all string) {
			r.check(tx.QueryRow(ctx, `SELECT string_agg(setting, ' ' ORDER BY name) FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'`).Scan(&all))
			return all
		}
		before := settings()
		for i, c := range []struct {
			fingerprint dedupe.Fingerprint
			fresh       bool
			err         error
		}{{content, true, nil}, {content, false, nil}, {other, false, semel.ErrConflict}, {content, false, nil}} {
			if fresh, err := inbox.Claim(ctx, tx, c.fingerprint); fresh != c.fresh || !errors.Is(err, c.err) {
				t.Errorf("claim %d gave %v, %v, want %v, %v", i, fresh, err, c.fresh, c.err)
			}
		}
		if settings() != before {
			t.Error("Claim changed a setting")
		}
		_, err := place(ctx, tx)
		return err
	}))
	if id, err := dedupe.Do(ctx, inbox, content, place); id != 0 || err != nil {
		t.Errorf("Do gave %d, %v for a claimed key, want the zero result", id, err)
	}
	r.wantOrders(1)
}

func TestFingerprintCountsOnlyTheNamedFields(t *testing.T) {
	t.Parallel()
	of := func(payload string) dedupe.Fingerprint {
		return dedupe.FingerprintOf("s", []byte(payload), "order.cents")
	}
	base := of(`{"order":{"cents":100},"note":"please"}`)
	if base != of(`{"note":"kindly","order":{"cents":100}}`) {
		t.Error("a field that is not named counts")
	}
	for _, pair := range [][2]string{{`{"order":{"cents":100}}`, `{"order":{"cents":101}}`}, {`{"a":1}`, `{"a":2}`}, {`not json`, `not  json`}} {
		if of(pair[0]) == of(pair[1]) || of(pair[0]) == (dedupe.Fingerprint{}) {
			t.Errorf("%s matches %s", pair[0], pair[1])
		}
	}
}
