package schema_test

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestKeyRangeHasTheIDsOfOneKey(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	keys := []string{"a", "A", " a ", `\x41`, `back\slash`, `it's "so"`, "é", "e\u0301", "鍵🔑", "a\tb", strings.Repeat("ü", 300)}
	for _, key := range keys {
		for _, id := range []pg.ID{
			schema.TaskID("shop", semel.Identity{Key: key}),
			schema.TaskID("mail", semel.Identity{Key: key, Scope: "acme", Hop: "second"}),
		} {
			got := testenv.Value[[]string](env, `SELECT ARRAY(SELECT key FROM unnest($2::text[]) key WHERE `+schema.KeyRange("$1::uuid", "key")+`)`, id.Arg(), keys)
			if !slices.Equal(got, []string{key}) {
				t.Errorf("an id of the key %q is in the ranges of %q", key, got)
			}
		}
	}
}

func TestFenceRenewsAllLeasesOrFailsTheTransaction(t *testing.T) {
	t.Parallel()
	env := testenv.NewMigrated(t)
	lease := func(key, cancelled string, abandoning bool) schema.Lease {
		l := schema.Lease{ID: pg.NewToken(), Token: pg.NewToken()}
		env.Exec(`WITH k AS (INSERT INTO semel.task_keys (id, last_seen, consumer, scope, key, hop, root, parent, cancelled)
				VALUES ($1, now(), '', '', $3, '', '', '', nullif($4, '')))
			INSERT INTO semel.task_pending (id, token, key, abandoning, due_at, state, aside, consumer, scope, hop, reason, error, attempts, stalls, crashes, subject, stream, stream_seq)
			VALUES ($1, $2, $3, $5, now(), 'running', false, '', '', '', '', '', 0, 0, 0, '', '', 0)`, l.ID.Arg(), l.Token.Arg(), key, cancelled, abandoning)
		return l
	}
	fence := func(leases ...schema.Lease) error {
		return env.DB().Do(t.Context(), func(b *pg.Batch) { schema.FenceLeases(b, time.Hour, leases...) })
	}
	held, undoing := lease("held", "", false), lease("undoing", "why", true)
	for name, lost := range map[string]schema.Lease{
		"cancelled":             lease("cancelled", "why", false),
		"ended":                 {ID: pg.NewToken(), Token: held.Token},
		"under the other token": {ID: undoing.ID, Token: held.Token},
	} {
		if err := fence(held, lost); pg.Code(err) != pg.CodeLeaseLost {
			t.Errorf("a task that is %s: %v", name, err)
		}
	}
	const renewed = `SELECT key FROM semel.task_pending WHERE due_at > now() ORDER BY key`
	env.WantRows(renewed)
	testenv.Must(t, fence(held, undoing))
	env.WantRows(renewed, "held", "undoing")
}

// Users' databases hold envelopes, so the bytes are pinned.
func TestEnvelope(t *testing.T) {
	const stored = "\x01\x03a.\xff" + "\x01A\x01\x00" + "\x01b\x012" + "\x01b\x00"
	want := schema.Message{Subject: "a.\xff", Header: map[string][]string{"b": {"2", ""}, "A": {"\x00"}}}
	if got := string(want.Envelope()); got != stored {
		t.Errorf("the envelope is %q, want %q", got, stored)
	}
	var got schema.Message
	if err := got.OpenEnvelope([]byte(stored)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("it opens as %+v, %v", got, err)
	}
	for _, damaged := range []string{"", "\x01", "\x02\x01a", "\x01\x02a", "\x01\x01a\x01b", "\x01\x80", "\x01" + strings.Repeat("\xff", 9) + "\x01"} {
		if got.OpenEnvelope([]byte(damaged)) == nil {
			t.Errorf("%q opens", damaged)
		}
	}
}
