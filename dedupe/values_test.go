package dedupe_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/dedupe"
)

func placeFor[T any](r *rig, inbox *dedupe.Inbox, result T) (T, error) {
	return dedupe.Do(r.key("k"), inbox, content, func(ctx context.Context, tx pgx.Tx) (T, error) {
		_, err := place(ctx, tx)
		return result, err
	})
}

func TestAResultIsNeverReadAsZero(t *testing.T) {
	r := newRig(t)
	inbox := r.inbox(dedupe.Config{})
	type lossy struct{ ID, cents int }
	if _, err := placeFor(r, inbox, lossy{1, 500}); !strings.Contains(fmt.Sprint(err), "lossy.cents would be lost") {
		t.Errorf("a lossy result: got %v", err)
	}
	r.wantOrders(0)

	_, err := placeFor(r, inbox, struct{ ID, Cents int }{1, 500})
	r.check(err)
	if _, err := placeFor(r, inbox, struct{ ID, Total int }{}); !strings.Contains(fmt.Sprint(err), `has "Cents"`) {
		t.Errorf("a renamed member: got %v", err)
	}
	r.wantOrders(1)
}
