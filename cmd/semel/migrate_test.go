package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/semel/semel/internal/schema"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMigrateAppliesOnce(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	devRun(t.Context(), env, "", "migrate", "--schema", "mine").require(t, 0, "Migrated schema mine from version 0 to ")
	devRun(t.Context(), env, "", "migrate", "--schema", "mine").require(t, 0, "Schema mine is up to date")
	if n := env.Count(`SELECT count(*) FROM mine.task_keys`); n != 0 {
		t.Errorf("%d keys in a new schema", n)
	}
}

func TestMigratePrintsWhatItWouldApply(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	for _, format := range []string{"sql", "goose"} {
		printed := devRun(t.Context(), env, "", "migrate", "--schema", format+"_made", "--print", format)
		printed.require(t, 0)
		annotated := strings.HasPrefix(printed.stdout, "-- +goose Up\n-- +goose StatementBegin\n") &&
			strings.HasSuffix(printed.stdout, "\n-- +goose StatementEnd\n")
		if annotated != (format == "goose") {
			t.Errorf("%s: goose's annotations: %t", format, annotated)
		}
		env.Exec(printed.stdout)
		devRun(t.Context(), env, "", "migrate", "--schema", format+"_made").require(t, 0, "is up to date")
	}
	devRun(t.Context(), env, "", "migrate", "--print", "yaml").require(t, exitUsage, "use sql or goose")
	devRun(t.Context(), env, "", "migrate", "--from", "1").require(t, exitUsage, "--from needs --print")
	devRun(t.Context(), env, "", "migrate", "--print", "sql", "--from", "999").require(t, 1, "no migration after version 999")
}

func TestMigrateNamesTheCopiesThatKeepItFromRunning(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	const endOfVersion2 = "migrations (version) VALUES (2);"
	script, _, _ := strings.Cut(devRun(t.Context(), env, "", "migrate", "--schema", "mine", "--print", "sql").stdout, endOfVersion2)
	env.Exec(script + endOfVersion2)
	env.Exec(`INSERT INTO mine.copies (id, kind, consumer, version, schema_version, host, pid, alive_until)
		VALUES (gen_random_uuid(), 'worker', 'orders', 'v0', 2, 'box', 41, now() + interval '1 hour')`)

	refused := devRun(t.Context(), env, "", "migrate", "--schema", "mine")
	refused.require(t, 1, "schema mine stays at version 2", "worker orders on box (process 41)", "Stop them")
	if strings.Contains(refused.stderr, "SQLSTATE") {
		t.Errorf("the refusal reads as a failure of Postgres: %s", refused.stderr)
	}
	env.Exec(`UPDATE mine.copies SET alive_until = now()`)
	devRun(t.Context(), env, "", "migrate", "--schema", "mine").require(t, 0, "Migrated schema mine from version 2 to ")
}

func TestMigrateRefusesANewerSchema(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	devRun(t.Context(), env, "", "migrate", "--schema", "mine").require(t, 0)
	env.Exec(`INSERT INTO mine.migrations (version) SELECT max(version) + 1 FROM mine.migrations`)
	devRun(t.Context(), env, "", "migrate", "--schema", "mine").require(t, 1,
		fmt.Sprintf("is at version %d and this release needs %d", schema.Current+1, schema.Current), "the release that migrated it")
}
