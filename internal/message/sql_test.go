package message

import (
	"reflect"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func compose(t *testing.T, id semel.Identity, draft Draft) *Outgoing {
	t.Helper()
	draft.Subject = "events.placed"
	o, err := Compose(t.Context(), "shop", id, draft, DefaultMaxPayload)
	testenv.Must(t, err)
	return o
}

func TestEachMessageOfACommitGoesToItsLogOrTheOutbox(t *testing.T) {
	t.Parallel()
	rows := []*Outgoing{
		compose(t, semel.Identity{Scope: "acme", Key: "now", Parent: "p"}, Draft{}),
		compose(t, semel.Identity{Scope: "acme", Key: "logged", Parent: "q"}, Draft{}),
		compose(t, semel.Identity{Scope: "other", Key: "later", Parent: "p"}, Draft{Delay: 10 * time.Minute, OrderingKey: "account"}),
	}
	rows[1].Place = LogPlace{Log: 7, N: 1}
	env := testenv.NewMigrated(t)
	env.Exec(`INSERT INTO semel.relay_logs (id, due_at) VALUES (7, now())`)
	testenv.Must(t, env.DB().Do(t.Context(), func(b *pg.Batch) { Enqueue(b, rows) }))
	env.WantRows(`SELECT concat_ws(' ', key, date_trunc('minute', not_before - created_at), date_trunc('minute', due_at - created_at), ordering_key)
		FROM semel.relay_outbox ORDER BY seq`, "now 00:00:00 00:00:00", "later 00:10:00 00:10:00 account")
	env.WantRows(`SELECT key FROM semel.relay_unsent ORDER BY 1`, "later", "logged", "now")

	const asked = `SELECT s || '/' || k FROM unnest('{acme,other}'::text[]) s, unnest('{now,logged,p,q}'::text[]) k WHERE `
	env.WantRows(env.DB().SQL(asked+HasUnsent("key", "s", "k")+` ORDER BY s, k`), "acme/logged", "acme/now")
	env.WantRows(env.DB().SQL(asked+HasUnsent("parent", "s", "k")+` ORDER BY s, k`), "acme/p", "acme/q", "other/p")
}

func TestShortEnvelopeOpensAsTheWholeMessage(t *testing.T) {
	t.Parallel()
	for _, id := range []semel.Identity{
		{Key: "k"},
		{Key: "k", Scope: "acme", Hop: "h", Root: "r", Parent: "p"},
		{Key: `"quoted" \ é`, Scope: `"a"`, Root: `"r"`, Parent: `p "q"`},
	} {
		whole := compose(t, id, Draft{Header: map[string][]string{"Own": {"a", "b"}}})
		whole.Message.Header[HeaderAwaited] = []string{"true"}
		id.Root = "" // It has no column.
		read := &Outgoing{Identity: id, Message: schema.Message{Subject: whole.Message.Subject}}
		testenv.Must(t, read.OpenEnvelope(whole.shortEnvelope()))
		if !reflect.DeepEqual(read.Message, whole.Message) {
			t.Errorf("got %+v, want %+v", read.Message, whole.Message)
		}
	}
}
