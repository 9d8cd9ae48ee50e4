package message

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// claimed is messages that a relay has reserved, with the keys prefix0, prefix1 and so on.
func claimed(prefix string, n int) (rows []*Outgoing) {
	token := pg.NewToken()
	for i := range n {
		rows = append(rows, &Outgoing{
			ID: NewMessageID(), Consumer: "shop", Identity: semel.Identity{Scope: "acme", Key: fmt.Sprint(prefix, i), Parent: prefix},
			Message: schema.Message{Subject: "events"}, Token: token, SearchFrom: StreamPosition{Stream: "EVENTS", Sequence: 7},
		})
	}
	return rows
}

func enqueue(t *testing.T, rows []*Outgoing) *testenv.Env {
	t.Helper()
	env := testenv.NewMigrated(t)
	testenv.Must(t, env.DB().Do(t.Context(), func(b *pg.Batch) { Enqueue(b, rows, time.Hour) }))
	return env
}

func TestEnqueuedMessageIsDueWhenItsClaimOrItsDelayEnds(t *testing.T) {
	t.Parallel()
	rows := claimed("m", 3)
	for _, o := range rows[1:] {
		o.Token, o.SearchFrom = pg.ID{}, StreamPosition{}
	}
	rows[2].Delay, rows[2].OrderingKey = 10*time.Minute, "account"
	enqueue(t, rows).WantRows(`SELECT concat_ws(' ', key, date_trunc('minute', not_before - created_at), date_trunc('minute', due_at - created_at), floor_stream, ordering_key)
		FROM semel.relay_outbox ORDER BY seq`, "m0 00:00:00 01:00:00 EVENTS", "m1 00:00:00 00:00:00", "m2 00:10:00 00:10:00 account")
}

func TestBundleHasOnlyMessagesThatLoseNothingInIt(t *testing.T) {
	t.Parallel()
	few, odd := claimed("few", leastBundled-1), claimed("odd", 5)
	BundleUp(few)
	if few[0].Bundle != nil {
		t.Errorf("%d messages are bundled", len(few))
	}
	odd[0].Identity.Hop, odd[1].NeedsListener, odd[2].Identity.Scope, odd[3].Consumer, odd[4].SearchFrom.Sequence = "next", true, "other", "mail", 8
	rows := slices.Concat(odd[:2], claimed("plain", leastBundled), odd[2:])
	BundleUp(rows)
	env := enqueue(t, rows)
	env.WantRows(`SELECT key FROM semel.relay_outbox ORDER BY seq`, "odd0", "odd1", "odd2", "odd3", "odd4")
	env.WantRows(`SELECT concat_ws(' ', string_agg(right(key, 1), '' ORDER BY seq), consumer, scope, floor_stream, floor_seq, date_trunc('minute', due_at - created_at))
		FROM semel.relay_bundled GROUP BY consumer, scope, floor_stream, floor_seq, due_at, created_at`, "01234567 shop acme EVENTS 7 01:00:00")

	env.WantRows(env.DB().SQL(`SELECT count(*) FROM `+UnsentMessages+` o`), fmt.Sprint(len(rows)))
	const asked = `SELECT s || '/' || k FROM unnest('{acme,other}'::text[]) s, unnest('{odd,odd0,plain,plain7}'::text[]) k WHERE `
	env.WantRows(env.DB().SQL(asked+HasUnsent("key", "s", "k")+` ORDER BY s, k`), "acme/odd0", "acme/plain7")
	env.WantRows(env.DB().SQL(asked+HasUnsent("parent", "s", "k")+` ORDER BY s, k`), "acme/odd", "acme/plain", "other/odd")
}
