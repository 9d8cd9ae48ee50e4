package migrations_test

import (
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestStoredSignalGoesToTheTasksThatTookItOrWaitForIt(t *testing.T) {
	t.Parallel()
	env := atVersion(t, testenv.New(t), 2)
	env.Exec(`INSERT INTO semel.answers (id, scope, key, kind, name, state, taken) VALUES (md5('signal')::uuid, '', 'k', 'signal', 'approval', 'given', true);
		CREATE TABLE had AS SELECT md5(name)::uuid AS id, * FROM (VALUES ('took', 'signal approval'), ('waits', NULL), ('lost', 'timer'), ('purged', 'signal approval')) v(name, winner);
		INSERT INTO semel.keys (id, last_seen, consumer, scope, key, hop, root, parent, fingerprint)
			SELECT id, now(), name, '', 'k', '', '', '', 'same' FROM had WHERE name <> 'purged';
		INSERT INTO semel.waits (id, task, consumer, scope, key, hop, kind, name, answers, winner)
			SELECT id, id, name, '', 'k', '', 'first', 'w', ARRAY[md5('signal')::uuid], winner FROM had`)
	wantUp(t, env.Pool, "")
	got := testenv.Value[string](env, `SELECT concat_ws('; ',
		(SELECT string_agg(name, ' ' ORDER BY name) FROM had WHERE id = ANY (a.takers)), cardinality(marks),
		(SELECT string_agg(consumer, ' ' ORDER BY consumer) FROM semel.journal_waits)) FROM semel.journal_answers a`)
	if want := "purged took waits; 1; lost took waits"; got != want {
		t.Errorf("takers, marks and waits are %q, want %q", got, want)
	}
}
