package migrations_test

import (
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestSemelsValuesGetLZ4WherePostgresHasIt(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`CREATE SCHEMA shared; CREATE TABLE shared.invoices (pdf bytea)`)
	testenv.Must(t, migrations.Up(t.Context(), env.Pool, "shared"))
	hasLZ4 := env.Count(`SELECT count(*) FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)`)
	// Postgres 13 lacks the column.
	const withLZ4 = `SELECT count(*) FROM pg_attribute a WHERE to_jsonb(a) ->> 'attcompression' = 'l' AND attrelid = ('shared.' || $1)::regclass AND attname = $2`
	for table, column := range map[string]string{
		"task_keys": "result", "task_pending": "payload", "queued_intake": "payload", "relay_outbox": "payload",
		"journal_effects": "output", "journal_memos": "value", "journal_answers": "value",
	} {
		if env.Count(withLZ4, table, column) != hasLZ4 {
			t.Errorf("%s.%s has the wrong compression", table, column)
		}
	}
	if env.Count(withLZ4, "invoices", "pdf") > 0 {
		t.Error("a table of the application was changed")
	}
}
